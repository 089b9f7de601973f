// Weight gradient of depthwise and narrowly grouped layers.
#pragma once

#include "cpu/kernels/lane_source.h"

namespace gradops::GRADOPS_ISA {

// Adds one tile to the gradients of a run of taps, which stay in registers throughout.
template <int kTaps, class T, class P>
[[gnu::noinline]] void correlate(const Rows& rows, const P& planes, const LaneRun& run, const T* dy,
                                 T* gradients, Index gradient_step, Prefetcher& prefetcher) {
  constexpr int kChunk = 7;
  // Several sums for each tap, to hide the latency of the additions.
  constexpr int kCopies = min(min(ceil_div(9, kTaps), (kRegisters - 1) / kTaps - 1), kChunk);
  Vec<T> sums[kCopies][kTaps];
  GRADOPS_UNROLL
  for (int i = 0; i < kCopies * kTaps; ++i) sums[i / kTaps][i % kTaps] = Vec<T>{};
  const Index width = rows.width;
  for (const Row& row : rows.rows) {
    prefetcher.after(width);
    auto x = planes.from(row.slot, run);
    Index left = width;
    for (; left >= kChunk; left -= kChunk, x.slots += kChunk, dy += kChunk * kLanes<T>) {
      Vec<T> window[kChunk];
      GRADOPS_UNROLL
      for (int s = 0; s < kChunk + kTaps - 1; ++s) {
        if (s < kChunk) window[s] = load(dy + s * kLanes<T>);
        const Vec<T> value = x[s];
        GRADOPS_UNROLL
        for (int t = 0; t < kTaps; ++t) {
          if (0 <= s - t && s - t < kChunk) sums[(s - t) % kCopies][t] += value * window[s - t];
        }
      }
    }
    for (; left > 0; --left, ++x.slots, dy += kLanes<T>) {
      GRADOPS_UNROLL
      for (int t = 0; t < kTaps; ++t) sums[0][t] += x[t] * load(dy);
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

  T* const staged_dy = plan.staged_dy.in<T>(scratch);
  T* const sums = plan.sums.in<T>(scratch);
  zero(sums, panels.offset(0, vectors.size()));
  const E *const x = arrays.x.of<E>(problem), *const dy = arrays.dy.of<E>(problem);
  LaneSource<E> source(plan, x, scratch);
  const auto add_tile = [&](const Box& box, Prefetcher& prefetcher) {
    source.start_tile(box);
    const Rows rows = list_rows(tiling, box, tiling.phases[0], plan.tile.rows.in<Row>(scratch));
    for (Index vector = vectors.begin; vector < vectors.end; ++vector) {
      const Range channels = panels.columns_of(vector);
      pack_positions(dy + channels.begin, panels.columns, rows, channels.size(), staged_dy);
      T* const gradients = sums + panels.offset(0, vector - vectors.begin);
      source.read(channels, [&]<int kTaps>(const auto& source_planes) {
        for (const LaneRun& run : phase.runs) {
          correlate<kTaps>(rows, source_planes, run, staged_dy, gradients + run.weight * kLanes<T>,
                           planes * kLanes<T>, prefetcher);
        }
        for (const LaneRun& run : phase.singles) {
          correlate<1>(rows, source_planes, run, staged_dy, gradients + run.weight * kLanes<T>, 0,
                       prefetcher);
        }
      });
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
