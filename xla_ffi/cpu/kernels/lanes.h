// Forward pass and input gradient of depthwise and narrowly grouped layers.
#pragma once

#include "cpu/kernels/lane_stage.h"

namespace gradops::GRADOPS_ISA {

inline constexpr int kStripWidth = kRegisters == 32 ? 14 : 8;
inline constexpr int kMiddleStripWidth = kRegisters == 32 ? 8 : 6, kNarrowStripWidth = 4;

// Each loaded slot serves every tap of the run that reads it.
template <class T, int kTaps, int kResults>
GRADOPS_INLINE void add_run(Vec<T> (&sums)[kResults], const T* slots, const T* weights,
                            Index weight_step) {
  Vec<T> taps[kTaps];
  GRADOPS_UNROLL
  for (int t = 0; t < kTaps; ++t) taps[t] = load(weights + t * weight_step);
  GRADOPS_UNROLL
  for (int s = 0; s < kResults + kTaps - 1; ++s) {
    const Vec<T> value = load(slots + s * kLanes<T>);
    GRADOPS_UNROLL
    for (int t = 0; t < kTaps; ++t) {
      if (0 <= s - t && s - t < kResults) sums[s - t] += value * taps[t];
    }
  }
}

// Makes kResults neighbouring results. It may read slots past the tile, for results not wanted.
template <class T, int kTaps, int kResults>
[[gnu::noinline]] void slide(const LanePhase& phase, const T* staged, const T* weights,
                             Index weight_step, Vec<T> start, T* result, Index result_step) {
  Vec<T> sums[kResults];
  GRADOPS_UNROLL
  for (int r = 0; r < kResults; ++r) sums[r] = start;
  for (const LaneRun& run : phase.runs) {
    add_run<T, kTaps>(sums, staged + run.slot * kLanes<T>, weights + run.weight * kLanes<T>,
                      weight_step);
  }
  for (const LaneRun& run : phase.singles) {
    add_run<T, 1>(sums, staged + run.slot * kLanes<T>, weights + run.weight * kLanes<T>, 0);
  }
  GRADOPS_UNROLL
  for (int r = 0; r < kResults; ++r, result += result_step) store(result, sums[r]);
}

template <class E, int kTaps>
void slide_rows(const LanePlan& plan, const LanePhase& phase, const Rows& rows,
                const Sum<E>* staged, const Sum<E>* weights, Vec<E> start, E* result,
                Index channels, Prefetcher& prefetcher) {
  using T = Sum<E>;
  const Index result_channels = plan.panels.columns, weight_step = plan.group_sources * kLanes<T>;
  const Index step = rows.width > 1 ? plan.tiling.axes[kWidth].result_step * result_channels : 0;
  for (Index first = 0; first < rows.width;) {
    const Index left = rows.width - first;
    const auto strip = [&]<int kResults>() {
      const Index count = min(left, kResults);
      for (const Row& row : rows.rows) {
        prefetcher.after(count);
        const T* const from = staged + (row.slot + first) * kLanes<T>;
        E* const to = result + row.pixel * result_channels + first * step;
        if constexpr (std::is_same_v<E, T>) {
          if (count == kResults && channels == kLanes<T>) {
            slide<T, kTaps, kResults>(phase, from, weights, weight_step, start, to, step);
            continue;
          }
        }
        alignas(kVectorBytes) T made[kResults * kLanes<T>];
        slide<T, kTaps, kResults>(phase, from, weights, weight_step, start, made, kLanes<T>);
        for (Index r = 0; r < count; ++r)
          store(to + r * step, load(made + r * kLanes<T>), channels);
      }
      first += count;
    };
    if (left <= kNarrowStripWidth) {
      strip.template operator()<kNarrowStripWidth>();
    } else if (left <= kMiddleStripWidth || (kStripWidth < left && left <= 2 * kMiddleStripWidth)) {
      strip.template operator()<kMiddleStripWidth>();
    } else {
      strip.template operator()<kStripWidth>();
    }
  }
}

template <class E>
void lanes(const LanePlan& plan, const ConvArrays& arrays, Index task, std::byte* scratch) {
  using T = Sum<E>;
  const Tiling& tiling = plan.tiling;
  const Panels& panels = plan.panels;
  const Range vectors =
      piece(take_coordinate(task, plan.vector_blocks), plan.vector_block, panels.count);
  const Index slice = take_coordinate(task, plan.slices.count), problem = task;
  const E* const source = arrays.source.of<E>(problem);
  const E* const bias = arrays.bias.of<E>(problem);
  E* const result = arrays.result.of<E>(problem);
  T* const staged = plan.tile.staged.in<T>(scratch);
  zero(staged + plan.group_sources * tiling.slots * kLanes<T>, kStripWidth * kLanes<T>);

  const auto make_tile = [&](const Box& box, Prefetcher& prefetcher) {
    fill_gaps(tiling, box, result, bias, panels.columns,
              {vectors.begin * kLanes<T>, panels.columns_of(vectors.end - 1).end});
    const List<Copy> copies = prepare_lanes<T>(plan, box, scratch);
    for (Index vector = vectors.begin; vector < vectors.end; ++vector) {
      const Range channels = panels.columns_of(vector);
      stage_lanes(plan, copies, source, channels, staged);
      const T* const weights = arrays.weights.of<T>(problem) + panels.offset(0, vector);
      const Vec<T> start = bias ? load(bias + channels.begin, channels.size()) : Vec<T>{};
      for (Index p = 0; p < tiling.phases.size; ++p) {
        const Rows rows = list_rows(tiling, box, tiling.phases[p], plan.tile.rows.in<Row>(scratch));
        with_run_length(plan, [&]<int kTaps>() {
          slide_rows<E, kTaps>(plan, plan.phases[p], rows, staged, weights, start,
                               result + channels.begin, channels.size(), prefetcher);
        });
      }
    }
  };
  for_each_tile<E>(plan, slice, vectors, source, result, tiling.phases.size, make_tile);
}

}  // namespace gradops::GRADOPS_ISA
