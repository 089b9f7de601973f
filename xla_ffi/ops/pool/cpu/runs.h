// Averages of under a vector of channels over wide windows, and their gradients. Each row of such a
// window is one run of memory, in which the channels take turns.
#pragma once

#include "ops/pool/cpu/walk.h"

namespace gradops::GRADOPS_ISA {

template <class E>
void average_runs(const PoolTile& tile) {
  const Index channels = tile.channels;
  // The lanes that hold whole pixels. The others are summed too, and then ignored.
  const Index step = kLanes<E> / channels * channels;
  for_each_span_row(tile, [&](const SpanRow& row) {
    E* result = static_cast<E*>(tile.result) + row.result;
    for (const Span& width : tile.axes[kWidth].spans) {
      const E* const first =
          static_cast<const E*>(tile.source) + row.source + width.first * channels;
      const Index count = width.count * channels;
      LongSum<E> total;
      total.clear();
      for (Index d = 0; d < row.depth; ++d) {
        for (Index h = 0; h < row.height; ++h) {
          const E* const run = first + d * row.depth_step + h * row.height_step;
          for (Index i = 0; i < count;) {
            Vec<E> block{};
            for (const Index end = min(count, i + kSumBlock * step); i < end; i += step) {
              block += load(run + i, count - i);
            }
            total.add(block);
          }
        }
      }
      for (Index c = 0; c < channels; ++c) {
        double sum = 0;
        for (Index lane = c; lane < step; lane += channels) sum += total.total[lane];
        store_one(result++,
                  static_cast<Sum<E>>(sum) / static_cast<Sum<E>>(row.cells * width.cells));
      }
    }
  });
}

// The source holds each window's share. Along the width, the spans are the windows, cut to the
// `width` results. `sums` has room for a row of those, and a vector more.
template <class E>
void spread_runs(const PoolTile& tile, Index width, void* scratch) {
  using T = Sum<E>;
  constexpr Index kCount = kLanes<E>;
  const Index channels = tile.channels;
  T* const sums = static_cast<T*>(scratch);
  // The channel of each lane, in the vectors of a run. They recur after `channels` vectors.
  Ints<E> turns[kCount];
  for (Index i = 0, c = 0; i < channels * kCount; ++i, c = c + 1 < channels ? c + 1 : 0) {
    turns[i / kCount][i % kCount] = static_cast<LaneInt<E>>(c);
  }
  SpanRow last{};
  last.depth = -1;
  for_each_span_row(tile, [&](const SpanRow& row) {
    if (row.source != last.source || row.depth != last.depth || row.height != last.height) {
      last = row;
      zero(sums, width * channels + kCount);
      const T* shares = static_cast<const T*>(tile.source) + row.source;
      for (const Span& window : tile.axes[kWidth].spans) {
        Vec<E> share{};
        for (Index d = 0; d < row.depth; ++d) {
          for (Index h = 0; h < row.height; ++h) {
            share += load(shares + d * row.depth_step + h * row.height_step, channels);
          }
        }
        shares += channels;
        T* to = sums + window.first * channels;
        for (Index left = window.count * channels, turn = 0; left > 0; left -= kCount) {
          const Vec<E> before = load(to), after = before + permute(share, turns[turn]);
          const auto inside = lane_numbers<E>() < static_cast<LaneInt<E>>(min(left, kCount));
          store(to, inside ? after : before);
          to += kCount, turn = turn + 1 < channels ? turn + 1 : 0;
        }
      }
    }
    convert(static_cast<E*>(tile.result) + row.result, sums, width * channels);
  });
}

}  // namespace gradops::GRADOPS_ISA
