// Weight gradient of depthwise and narrowly grouped layers.
#pragma once

#include "ops/conv/cpu/depthwise/rotations.h"
#include "ops/conv/cpu/depthwise/stage.h"

namespace gradops::GRADOPS_ISA {

// How the channels of a group meet.
enum class Mixing { kPermutations, kRotations, kBroadcasts };

// One vector of a staged tile, and the gradients that it adds to.
template <class T>
struct GradientTile {
  Ints<T> rotation;  // the order of the lanes of dy, for kRotations
  Rows rows;
  const T *source, *dy;
  T* gradients;
  Index gradient_step;
};

// sums[t] += slots(i + t) * dy[i], for each i.
template <class V, int kTaps, int kCount, class Slots>
GRADOPS_INLINE void add_correlations(V (&sums)[kTaps], Slots slots, const V (&dy)[kCount]) {
  GRADOPS_UNROLL
  for (int s = 0; s < kCount + kTaps - 1; ++s) {
    V value = slots(s);
    if constexpr (kTaps > 1) keep_in_register(value);
    GRADOPS_UNROLL
    for (int t = 0; t < kTaps; ++t) {
      if (0 <= s - t && s - t < kCount) sums[t] += value * dy[s - t];
    }
  }
}

template <int kChunk, Mixing kMixing, class T, int kRuns, int kTaps>
GRADOPS_INLINE void correlate_chunk(Vec<T> (&sums)[kRuns][kTaps], const T* x,
                                    const Index (&offsets)[kRuns], const T* dy, Ints<T> rotation) {
  Vec<T> window[kChunk];
  GRADOPS_UNROLL
  for (int i = 0; i < kChunk; ++i) {
    window[i] = load(dy + i * kLanes<T>);
    if constexpr (kMixing == Mixing::kRotations) window[i] = permute(window[i], rotation);
    keep_in_register(window[i]);
  }
  GRADOPS_UNROLL
  for (int r = 0; r < kRuns; ++r) {
    add_correlations(
        sums[r],
        [&](int s) __attribute__((always_inline)) {
          return read_slot<kMixing == Mixing::kBroadcasts>(x + offsets[r] + s * kLanes<T>);
        },
        window);
  }
}

// Adds one tile to the gradients of some runs of taps, which stay in registers throughout.
template <class T, Mixing kMixing, int kRuns, int kTaps>
void correlate(const GradientTile<T>& tile, const TapRun* runs, ListPrefetcher& prefetcher) {
  constexpr int kChunk = kTaps > 1 ? 4 : 1;
  Vec<T> sums[kRuns][kTaps];
  Index offsets[kRuns];
  GRADOPS_UNROLL
  for (int i = 0; i < kRuns * kTaps; ++i) sums[i / kTaps][i % kTaps] = Vec<T>{};
  GRADOPS_UNROLL
  for (int r = 0; r < kRuns; ++r) offsets[r] = runs[r].source;
  const Index width = tile.rows.width;
  const T* dy = tile.dy;
  const Ints<T> rotation = tile.rotation;
  for (const Row& row : tile.rows.rows) {
    prefetcher.after(width);
    const T* x = tile.source + row.slot * kLanes<T>;
    const auto add = [&]<int kCount>() __attribute__((always_inline)) {
      asm("" : "+r"(x));  // one pointer for all runs, rather than an addition for each
      correlate_chunk<kCount, kMixing>(sums, x, offsets, dy, rotation);
      x += kCount * kLanes<T>, dy += kCount * kLanes<T>;
    };
    for (Index chunk = width / kChunk; chunk > 0; --chunk) add.template operator()<kChunk>();
    if (kChunk > 2 && width & 2) add.template operator()<2>();
    if (kChunk > 1 && width & 1) add.template operator()<1>();
  }
  GRADOPS_UNROLL
  for (int i = 0; i < kRuns * kTaps; ++i) {
    T* const to = tile.gradients + runs[i / kTaps].weight + i % kTaps * tile.gradient_step;
    store(to, load(to) + sums[i / kTaps][i % kTaps]);
  }
}

template <class T, Mixing kMixing, int... kIndex>
void correlate_taps(const GradientTile<T>& tile, const PhaseTaps& phase, ListPrefetcher& prefetcher,
                    std::integer_sequence<int, kIndex...>) {
  for (Index first = 0; first < phase.runs.size; first += kGradRuns) {
    correlate<T, kMixing, kGradRuns, kRunTaps>(tile, &phase.runs[first], prefetcher);
  }
  static constexpr decltype(&correlate<T, kMixing, 1, 1>) kSingles[] = {
      correlate<T, kMixing, kIndex + 1, 1>...};
  for (Index first = 0; first < phase.singles.size;) {
    const Index count = even_piece(phase.singles.size - first, kGradSingles);
    kSingles[count - 1](tile, &phase.singles[first], prefetcher);
    first += count;
  }
}

// `sums` are laid out like the task's packed weights.
template <class E>
void write_gradients(const DepthwisePlan& plan, const DepthwiseTask& task, const Sum<E>* sums,
                     const Result& result) {
  const GradientSlice<E> dw{result, plan.slices.count, task.problem, task.slice};
  const WeightSteps& steps = plan.weight_steps;
  const List<Index> taps = plan.tiling.tap_weights;
  const Index sources = plan.group_sources;
  for (Index vector = task.vectors.begin; vector < task.vectors.end; ++vector) {
    const Range channels = plan.panels.columns_of(vector);
    // Taps that are neighbours in the window are one matrix for each source channel of a group.
    for (Index first = 0, end; first < taps.size; first = end) {
      for (end = first + 1; end < taps.size && taps[end] == taps[end - 1] + 1;) ++end;
      for (Index j = 0; j < sources; ++j) {
        dw.write(taps[first] * steps.tap + j * steps.input + channels.begin * steps.output,
                 steps.tap, steps.output, sums + (first * sources + j) * kLanes<E>,
                 sources * kLanes<E>, end - first, channels.size());
      }
    }
    sums += plan.panels.offset(0, 1);
  }
}

template <class E>
void staged_grad(const DepthwisePlan& plan, const WeightGradArrays& arrays, Index index,
                 std::byte* scratch) {
  using T = Sum<E>;
  const DepthwiseTask task(plan, index);
  const PhaseTaps& phase = plan.phases[0];
  const Index dy_step = plan.tiling.tile_positions * kLanes<T>;
  T* const dy_line = plan.results.in<T>(scratch);
  T* const sums = plan.sums.in<T>(scratch);
  zero(sums, plan.panels.offset(0, task.vectors.size()));
  const E* const x = arrays.x.of<E>(task.problem);
  const Pixels dy{arrays.dy.of<E>(task.problem), plan.result};
  StagedSource<E> source(plan, x, scratch);
  Rows rows{};
  const auto start_tile = [&](const Box& box) {
    source.start_tile(box);
    rows = list_phase_rows(plan, box, scratch)[0];
  };
  const auto add_line = [&](Index vector, Range channels, ListPrefetcher& prefetcher) {
    const T* const staged = source.stage(channels);
    for_each_pixel_run(rows, 1, [&](PixelRun run, Index before) {
      copy_line(dy.from(channels.begin), run, channels.size(), dy_line + before * kLanes<T>,
                dy_step);
    });
    for (Index v = 0; v * kLanes<T> < channels.size(); ++v) {
      T* const gradients = sums + plan.panels.offset(0, vector + v - task.vectors.begin);
      for (Index rotation = 0; rotation < plan.rotations; ++rotation) {
        const GradientTile<T> tile{lanes_before<T>(rotation + 1, plan.rotations),
                                   rows,
                                   staged + v * plan.vector_step,
                                   dy_line + v * dy_step,
                                   gradients + rotation * kLanes<T>,
                                   plan.group_sources * kLanes<T>};
        constexpr std::make_integer_sequence<int, kGradSingles> kCounts;
        if (plan.rotations > 1) {
          correlate_taps<T, Mixing::kRotations>(tile, phase, prefetcher, kCounts);
        } else if (plan.access == SourceAccess::kBroadcast) {
          correlate_taps<T, Mixing::kBroadcasts>(tile, phase, prefetcher, kCounts);
        } else {
          correlate_taps<T, Mixing::kPermutations>(tile, phase, prefetcher, kCounts);
        }
      }
    }
  };
  const Index passes = phase.runs.size / kGradRuns + ceil_div(phase.singles.size, kGradSingles);
  for_each_line(plan, task, x, dy.data, passes * plan.rotations, scratch, start_tile, add_line);
  if (plan.rotations > 1) {
    reorder_for_rotations(sums, task.vectors.size() * plan.tiling.tap_slots.size, plan.rotations,
                          true);
  }
  write_gradients<E>(plan, task, sums, arrays.dw);
}

}  // namespace gradops::GRADOPS_ISA
