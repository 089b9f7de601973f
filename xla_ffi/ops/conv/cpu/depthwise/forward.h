// Forward pass and input gradient of depthwise and narrowly grouped layers.
#pragma once

#include "ops/conv/cpu/depthwise/rotations.h"
#include "ops/conv/cpu/depthwise/stage.h"

namespace gradops::GRADOPS_ISA {

// Adds a run of taps to neighbouring results. Each of the slots(i) is loaded once for all of them.
template <int kTaps, class T, int kResults, class Slots>
GRADOPS_INLINE void add_run(Vec<T> (&sums)[kResults], Slots slots, const T* weights,
                            Index weight_step) {
  Vec<T> taps[kTaps];
  GRADOPS_UNROLL
  for (int t = 0; t < kTaps; ++t) taps[t] = load(weights + t * weight_step);
  GRADOPS_UNROLL
  for (int s = 0; s < kResults + kTaps - 1; ++s) {
    Vec<T> value = slots(s);
    if constexpr (kTaps > 1) keep_in_register(value);
    GRADOPS_UNROLL
    for (int t = 0; t < kTaps; ++t) {
      if (0 <= s - t && s - t < kResults) sums[s - t] += value * taps[t];
    }
  }
}

// One phase of a line of result channels.
template <class T>
struct LineFilter {
  Ints<T> rotation;
  PhaseTaps phase;
  Index vectors, rotations;
  const T *source, *weights;
  TileEpilogue<T> epilogue;
  Index vector_step, vector_weights, weight_step;
  List<Row> rows;
  // Position i of a row goes to result + row * row_step + row's pixel * pixel_step + i * step.
  T* result;
  Index row_step, pixel_step, step;
};

// Makes kResults neighbouring results in each row, from position `first` on.
template <class T, bool kBroadcasts, int kResults>
void slide(const LineFilter<T>& filter, Index first, ListPrefetcher& prefetcher) {
  for (Index i = 0; i < filter.rows.size; ++i) {
    const Row row = filter.rows[i];
    for (Index v = 0; v < filter.vectors; ++v) {
      prefetcher.after(kResults);
      const T* const slots =
          filter.source + v * filter.vector_step + (row.slot + first) * kLanes<T>;
      const T* weights = filter.weights + v * filter.vector_weights;
      Vec<T> sums[kResults];
      GRADOPS_UNROLL
      for (int r = 0; r < kResults; ++r) sums[r] = Vec<T>{};
      for (Index rotations = filter.rotations; rotations > 0; --rotations, weights += kLanes<T>) {
        if (!kBroadcasts && filter.rotations > 1) {
          const Ints<T> rotation = reloaded(filter.rotation);
          GRADOPS_UNROLL
          for (int r = 0; r < kResults; ++r) sums[r] = permute(sums[r], rotation);
        }
        for (const TapRun& run : filter.phase.runs) {
          // Without the registers for a run, its taps go one at a time.
          constexpr int kTaps = kResults + kRunTaps < kRegisters ? kRunTaps : 1;
          GRADOPS_UNROLL
          for (int t = 0; t < kRunTaps; t += kTaps) {
            add_run<kTaps>(sums, staged_slots<kBroadcasts>(slots + run.source + t * kLanes<T>),
                           weights + run.weight + t * filter.weight_step, filter.weight_step);
          }
        }
        for (const TapRun& run : filter.phase.singles) {
          add_run<1>(sums, staged_slots<kBroadcasts>(slots + run.source), weights + run.weight, 0);
        }
      }
      const Index step = filter.step;
      T* to = filter.result + i * filter.row_step + row.pixel * filter.pixel_step + first * step +
              v * kLanes<T>;
      const VectorEpilogue<T> finish = filter.epilogue.across(v * kLanes<T>);
      GRADOPS_UNROLL
      for (int r = 0; r < kResults; ++r, to += step) store(to, finish(sums[r]));
    }
  }
}

template <bool kBroadcasts, class T, int... kIndex>
void slide_rows(const LineFilter<T>& filter, Index width, ListPrefetcher& prefetcher,
                std::integer_sequence<int, kIndex...>) {
  static constexpr decltype(&slide<T, kBroadcasts, 1>) kSlides[] = {
      slide<T, kBroadcasts, kIndex + 1>...};
  for (Index first = 0; first < width;) {
    // Narrower strips leave registers for whole runs, but need enough sums to hide their latency.
    Index count = even_piece(width - first, min(kStripWidth, kRegisters - kRunTaps - 1));
    if (count <= 8) count = even_piece(width - first, kStripWidth);
    kSlides[count - 1](filter, first, prefetcher);
    first += count;
  }
}

template <class E>
void staged(const DepthwisePlan& plan, const PassArrays& arrays, Index index, std::byte* scratch) {
  using T = Sum<E>;
  const Tiling& tiling = plan.tiling;
  const Panels& panels = plan.panels;
  const DepthwiseTask task(plan, index);
  const Index problem = task.problem;
  const TileEpilogue<T> epilogue = arrays.epilogue<T>(problem);
  const Pixels result{arrays.result.of<E>(problem), plan.result};
  const Index result_step = tiling.axes[kWidth].result_step;
  StagedSource<E> source(plan, arrays.source.of<E>(problem), scratch);

  const auto make_phase = [&](LineFilter<T>& filter, const Rows& rows, Range channels,
                              ListPrefetcher& prefetcher) {
    const Index pitch = filter.vectors * kLanes<T>;
    const bool in_place =
        std::is_same_v<E, T> && plan.result.plane == 1 && channels.size() == pitch;
    filter.rows = rows.rows;
    filter.result =
        in_place ? reinterpret_cast<T*>(result.data + channels.begin) : plan.results.in<T>(scratch);
    filter.row_step = in_place ? 0 : rows.width * pitch;
    filter.pixel_step = in_place ? plan.result.channels : 0;
    filter.step = !in_place ? pitch : rows.width > 1 ? result_step * plan.result.channels : 0;
    constexpr std::make_integer_sequence<int, kStripWidth> kWidths;
    plan.access == SourceAccess::kBroadcast
        ? slide_rows<true>(filter, rows.width, prefetcher, kWidths)
        : slide_rows<false>(filter, rows.width, prefetcher, kWidths);
    if (in_place) return;
    for_each_pixel_run(rows, result_step, [&](PixelRun run, Index before) {
      result.from(channels.begin)
          .write(run, channels.size(), filter.result + before * pitch, pitch);
    });
  };

  List<Rows> phase_rows;
  const auto start_tile = [&](const Box& box) {
    fill_gaps(tiling, box, result, epilogue, task.channels);
    source.start_tile(box);
    phase_rows = list_phase_rows(plan, box, scratch);
  };
  const auto make_line = [&](Index vector, Range channels, ListPrefetcher& prefetcher) {
    LineFilter<T> filter{};
    filter.vectors = ceil_div(channels.size(), kLanes<T>);
    filter.source = source.stage(channels);
    filter.weights = arrays.weights.of<T>(problem) + panels.offset(0, vector);
    filter.epilogue = epilogue.from(channels.begin);
    filter.rotations = plan.rotations;
    filter.rotation = lanes_before<T>(1, plan.rotations);
    filter.vector_step = plan.vector_step;
    filter.vector_weights = panels.offset(0, 1);
    filter.weight_step = plan.group_sources * kLanes<T>;
    for (Index p = 0; p < tiling.phases.size; ++p) {
      filter.phase = plan.phases[p];
      make_phase(filter, phase_rows[p], channels, prefetcher);
    }
  };
  for_each_line<E>(plan, task, arrays.source.of<E>(problem), result.data, tiling.phases.size,
                   scratch, start_tile, make_line);
}

}  // namespace gradops::GRADOPS_ISA
