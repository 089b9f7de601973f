// Weight gradient of depthwise and narrowly grouped layers.
#pragma once

#include "cpu/kernels/lane_stage.h"

namespace gradops::GRADOPS_ISA {

// Adds one tile to the gradients of a run of taps, which stay in registers throughout.
template <class T, int kTaps>
[[gnu::noinline]] void correlate(const Rows& rows, const T* staged, const T* dy, T* gradients,
                                 Index gradient_step, Prefetcher& prefetcher) {
  constexpr int kChunk = 7;
  // Several sums for each tap, to hide the latency of the additions.
  constexpr int kCopies = min(min(ceil_div(9, kTaps), (kRegisters - 1) / kTaps - 1), kChunk);
  Vec<T> sums[kCopies][kTaps];
  GRADOPS_UNROLL
  for (int i = 0; i < kCopies * kTaps; ++i) sums[i / kTaps][i % kTaps] = Vec<T>{};
  const Index width = rows.width;
  for (const Row& row : rows.rows) {
    prefetcher.after(width);
    const T* x = staged + row.slot * kLanes<T>;
    Index left = width;
    for (; left >= kChunk; left -= kChunk, x += kChunk * kLanes<T>, dy += kChunk * kLanes<T>) {
      Vec<T> window[kChunk];
      GRADOPS_UNROLL
      for (int s = 0; s < kChunk + kTaps - 1; ++s) {
        if (s < kChunk) window[s] = load(dy + s * kLanes<T>);
        const Vec<T> value = load(x + s * kLanes<T>);
        GRADOPS_UNROLL
        for (int t = 0; t < kTaps; ++t) {
          if (0 <= s - t && s - t < kChunk) sums[(s - t) % kCopies][t] += value * window[s - t];
        }
      }
    }
    for (; left > 0; --left, x += kLanes<T>, dy += kLanes<T>) {
      GRADOPS_UNROLL
      for (int t = 0; t < kTaps; ++t) sums[0][t] += load(x + t * kLanes<T>) * load(dy);
    }
  }
  GRADOPS_UNROLL
  for (int t = 0; t < kTaps; ++t, gradients += gradient_step) {
    GRADOPS_UNROLL
    for (int copy = 1; copy < kCopies; ++copy) sums[0][t] += sums[copy][t];
    store(gradients, load(gradients) + sums[0][t]);
  }
}

template <class E>
void lanes_grad(const LanePlan& plan, const WeightGradArrays& arrays, Index task,
                std::byte* scratch) {
  using T = Sum<E>;
  const Tiling& tiling = plan.tiling;
  const Panels& panels = plan.panels;
  const LanePhase& phase = plan.phases[0];
  const Range vectors =
      piece(take_coordinate(task, plan.vector_blocks), plan.vector_block, panels.count);
  const Index slice = take_coordinate(task, plan.slices.count), problem = task;
  const Index planes = plan.group_sources;

  T* const staged = plan.tile.staged.in<T>(scratch);
  T* const staged_dy = plan.staged_dy.in<T>(scratch);
  T* const sums = plan.sums.in<T>(scratch);
  zero(sums, panels.offset(0, vectors.size()));
  const E *const x = arrays.x.of<E>(problem), *const dy = arrays.dy.of<E>(problem);
  const auto add_tile = [&](const Box& box, Prefetcher& prefetcher) {
    const List<Copy> copies = prepare_lanes<T>(plan, box, scratch);
    const Rows rows = list_rows(tiling, box, tiling.phases[0], plan.tile.rows.in<Row>(scratch));
    for (Index vector = vectors.begin; vector < vectors.end; ++vector) {
      const Range channels = panels.columns_of(vector);
      stage_lanes(plan, copies, x, channels, staged);
      pack_positions(dy + channels.begin, panels.columns, rows, channels.size(), staged_dy);
      const auto add = [&]<int kTaps>(List<LaneRun> runs) {
        T* const gradients = sums + panels.offset(0, vector - vectors.begin);
        for (const LaneRun& run : runs) {
          correlate<T, kTaps>(rows, staged + run.slot * kLanes<T>, staged_dy,
                              gradients + run.weight * kLanes<T>, planes * kLanes<T>, prefetcher);
        }
      };
      with_run_length(plan, [&]<int kTaps>() { add.template operator()<kTaps>(phase.runs); });
      add.template operator()<1>(phase.singles);
    }
  };
  for_each_tile(plan, slice, vectors, x, dy, phase.runs.size + phase.singles.size, add_tile);

  const T* from = sums;
  for (Index vector = vectors.begin; vector < vectors.end; ++vector) {
    const Range channels = panels.columns_of(vector);
    for (Index tap : tiling.tap_weights) {
      for (Index plane = 0; plane < planes; ++plane, from += kLanes<T>) {
        const Index offset = (tap * planes + plane) * panels.columns + channels.begin;
        write_slice<E>(arrays.dw, plan.slices, problem, slice, offset, from, channels.size());
      }
    }
  }
}

}  // namespace gradops::GRADOPS_ISA
