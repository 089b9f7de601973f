// Forward pass and input gradient of depthwise and narrowly grouped layers.
#pragma once

#include "cpu/kernels/lane_source.h"

namespace gradops::GRADOPS_ISA {

inline constexpr int kNarrowStripWidth = kRegisters == 32 ? 8 : 6;

// Each loaded slot serves every tap of the run that reads it.
template <int kTaps, class T, int kResults, class Reader>
GRADOPS_INLINE void add_run(Vec<T> (&sums)[kResults], const Reader slots, const T* weights,
                            Index weight_step) {
  Vec<T> taps[kTaps];
  GRADOPS_UNROLL
  for (int t = 0; t < kTaps; ++t) taps[t] = load(weights + t * weight_step);
  GRADOPS_UNROLL
  for (int s = 0; s < kResults + kTaps - 1; ++s) {
    const Vec<T> value = slots[s];
    GRADOPS_UNROLL
    for (int t = 0; t < kTaps; ++t) {
      if (0 <= s - t && s - t < kResults) sums[s - t] += value * taps[t];
    }
  }
}

// One phase of one vector of result channels.
template <class T>
struct LaneFilter {
  LanePhase phase;
  const T* weights;
  Index weight_step;
  Vec<T> start;
};

// Makes kResults neighbouring results. It may read slots past the tile, for results not wanted.
template <int kTaps, int kResults, class T, class P>
[[gnu::noinline]] void slide(const LaneFilter<T>& filter, const P& planes, Index slot, T* result,
                             Index result_step) {
  Vec<T> sums[kResults];
  GRADOPS_UNROLL
  for (int r = 0; r < kResults; ++r) sums[r] = filter.start;
  for (const LaneRun& run : filter.phase.runs) {
    add_run<kTaps>(sums, planes.from(slot, run), filter.weights + run.weight * kLanes<T>,
                   filter.weight_step);
  }
  for (const LaneRun& run : filter.phase.singles) {
    add_run<1>(sums, planes.from(slot, run), filter.weights + run.weight * kLanes<T>, 0);
  }
  GRADOPS_UNROLL
  for (int r = 0; r < kResults; ++r, result += result_step) store(result, sums[r]);
}

template <int kTaps, class E, class P>
void slide_rows(const LanePlan& plan, const LaneFilter<Sum<E>>& filter, const P& planes,
                const Rows& rows, E* result, Index channels, Prefetcher& prefetcher) {
  using T = Sum<E>;
  const Index result_channels = plan.panels.columns;
  const Index step = rows.width > 1 ? plan.tiling.axes[kWidth].result_step * result_channels : 0;
  for (Index first = 0; first < rows.width;) {
    const Index left = rows.width - first;
    const bool narrow =
        left <= kNarrowStripWidth || (kStripWidth < left && left <= 2 * kNarrowStripWidth);
    const auto make =
        narrow ? slide<kTaps, kNarrowStripWidth, T, P> : slide<kTaps, kStripWidth, T, P>;
    const Index made = narrow ? kNarrowStripWidth : kStripWidth, count = min(left, made);
    for (const Row& row : rows.rows) {
      prefetcher.after(count);
      E* const to = result + row.pixel * result_channels + first * step;
      if constexpr (std::is_same_v<E, T>) {
        if (count == made && channels == kLanes<T>) {
          make(filter, planes, row.slot + first, to, step);
          continue;
        }
      }
      alignas(kVectorBytes) T strip[kStripWidth * kLanes<T>];
      make(filter, planes, row.slot + first, strip, kLanes<T>);
      for (Index r = 0; r < count; ++r) store(to + r * step, load(strip + r * kLanes<T>), channels);
    }
    first += count;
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
  const E* const bias = arrays.bias.of<E>(problem);
  E* const result = arrays.result.of<E>(problem);
  LaneSource<E> source(plan, arrays.source.of<E>(problem), scratch);

  const auto make_tile = [&](const Box& box, Prefetcher& prefetcher) {
    fill_gaps(tiling, box, result, bias, panels.columns,
              {vectors.begin * kLanes<T>, panels.columns_of(vectors.end - 1).end});
    source.start_tile(box);
    Rows rows{};
    for (Index vector = vectors.begin; vector < vectors.end; ++vector) {
      const Range channels = panels.columns_of(vector);
      LaneFilter<T> filter{.phase = {},
                           .weights = arrays.weights.of<T>(problem) + panels.offset(0, vector),
                           .weight_step = plan.group_sources * kLanes<T>,
                           .start = bias ? load(bias + channels.begin, channels.size()) : Vec<T>{}};
      source.read(channels, [&]<int kTaps>(const auto& planes) {
        for (Index p = 0; p < tiling.phases.size; ++p) {
          if (vector == vectors.begin || tiling.phases.size > 1) {
            rows = list_rows(tiling, box, tiling.phases[p], plan.tile.rows.in<Row>(scratch));
          }
          filter.phase = plan.phases[p];
          slide_rows<kTaps>(plan, filter, planes, rows, result + channels.begin, channels.size(),
                            prefetcher);
        }
      });
    }
  };
  for_each_tile<E>(plan, slice, vectors, arrays.source.of<E>(problem), result, tiling.phases.size,
                   make_tile);
}

}  // namespace gradops::GRADOPS_ISA
