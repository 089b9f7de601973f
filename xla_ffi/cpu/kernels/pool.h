// Pools and their gradients: one walk over the windows, with channels in the lanes, and a small
// reducer for each operation.
#pragma once

#include "cpu/kernels/convert.h"
#include "cpu/pool_plans.h"

namespace gradops::GRADOPS_ISA {

template <class In, class Out, class Code>
struct PoolArrays {
  const In* source;
  Out* result;
  Code* winners;

  GRADOPS_INLINE Ints<In> winners_at(Index offset, Index count) const {
    return resize_lanes<Ints<In>>(read_lanes<Lanes<Code, kLanes<In>>>(winners + offset, count));
  }
};

// A reducer starts, is shown the sources in row-major order, and finishes by writing its result.
// Offsets are those of one vector, of which `count` lanes exist. An empty window's code is -1.
template <class E, class Code, bool kWritesWinners>
struct MaxReducer {
  using Arrays = PoolArrays<E, E, Code>;
  Vec<E> best;
  Ints<E> winner;

  GRADOPS_INLINE void start(const Arrays&, Index, Index, Ints<E> first_code) {
    best = broadcast<Vec<E>>(Sum<E>(-__builtin_inff()));
    winner = first_code;
  }
  GRADOPS_INLINE void add(const Arrays& arrays, Index source, Index count, Ints<E> code) {
    const Vec<E> value = load(arrays.source + source, count);
    // Ties keep the first; a NaN always takes over.
    const auto wins = (value > best) | (value != value);
    best = wins ? value : best;
    winner = wins ? code : winner;
  }
  GRADOPS_INLINE void finish(const Arrays& arrays, Index result, Index count, Sum<E>) {
    store(arrays.result + result, best, count);
    if constexpr (kWritesWinners) {
      write_lanes(arrays.winners + result, resize_lanes<Lanes<Code, kLanes<E>>>(winner), count);
    }
  }
};

template <class E, class Code>
struct GatherReducer {
  using Arrays = PoolArrays<E, E, Code>;
  Vec<E> chosen;
  Ints<E> winner;

  GRADOPS_INLINE void start(const Arrays& arrays, Index result, Index count, Ints<E>) {
    chosen = Vec<E>{};
    winner = arrays.winners_at(result, count);
  }
  GRADOPS_INLINE void add(const Arrays& arrays, Index source, Index count, Ints<E> code) {
    const Vec<E> value = load(arrays.source + source, count);
    chosen = winner == code ? value : chosen;
  }
  GRADOPS_INLINE void finish(const Arrays& arrays, Index result, Index count, Sum<E>) {
    store(arrays.result + result, chosen, count);
  }
};

enum class SumOf { kAll, kAllDivided, kWinners };

template <class In, class Out, SumOf kKind, class Code = std::uint8_t>
struct SumReducer {
  using Arrays = PoolArrays<In, Out, Code>;
  Vec<In> sum;

  GRADOPS_INLINE void start(const Arrays&, Index, Index, Ints<In>) { sum = Vec<In>{}; }
  GRADOPS_INLINE void add(const Arrays& arrays, Index source, Index count, Ints<In> code) {
    const Vec<In> more = sum + load(arrays.source + source, count);
    if constexpr (kKind == SumOf::kWinners) {
      sum = arrays.winners_at(source, count) == code ? more : sum;
    } else {
      sum = more;
    }
  }
  GRADOPS_INLINE void finish(const Arrays& arrays, Index result, Index count, Sum<In> cells) {
    store(arrays.result + result, kKind == SumOf::kAllDivided ? sum / cells : sum, count);
  }
};

// A plain float32 sum of a million cells can be off by a percent. This one adds them in blocks.
template <class E>
struct LargeAverageReducer {
  using Arrays = PoolArrays<E, E, std::uint8_t>;
  Vec<E> block, total;
  int in_block;

  GRADOPS_INLINE void start(const Arrays&, Index, Index, Ints<E>) {
    block = total = Vec<E>{};
    in_block = 0;
  }
  GRADOPS_INLINE void add(const Arrays& arrays, Index source, Index count, Ints<E>) {
    block += load(arrays.source + source, count);
    if (__builtin_expect(++in_block == kLargeWindow, 0)) {
      total += block;
      block = Vec<E>{};
      in_block = 0;
    }
  }
  GRADOPS_INLINE void finish(const Arrays& arrays, Index result, Index count, Sum<E> cells) {
    store(arrays.result + result, (total + block) / cells, count);
  }
};

// Wide layers are mostly averaged over large windows. There, only long reads from each pixel let
// the hardware prefetch.
template <class Reducer>
inline constexpr int kWidestPass = 4;
template <class E>
inline constexpr int kWidestPass<SumReducer<E, E, SumOf::kAllDivided>> = kRegisters / 2;

// One row of results, for kVectors vectors of channels at a time.
template <class E, class Reducer, int kVectors, bool kWhole>
[[gnu::noinline]] void reduce_row(const PoolTile& tile, const typename Reducer::Arrays arrays,
                                  const Span depth, const Span height, Index row_source,
                                  Index row_result, double row_cells, Range channels) {
  const PoolAxis &d_axis = tile.axes[1], &h_axis = tile.axes[2], w_axis = tile.axes[3];
  const Index d_step = d_axis.source_step(), d_code = d_axis.code_step;
  const Index h_step = h_axis.source_step(), h_code = h_axis.code_step;
  const Index w_step = w_axis.source_step();
  const Index count = kWhole ? kLanes<E> : channels.size();
  const auto codes = [](Index code) { return broadcast<Ints<E>>(static_cast<LaneInt<E>>(code)); };
  const Ints<E> w_code = codes(w_axis.code_step);
  for (const Span width : w_axis.spans) {
    const bool empty = depth.count == 0 || height.count == 0 || width.count == 0;
    const Index first_code = depth.code + height.code + width.code;
    for (Index c = channels.begin; c < channels.end; c += kVectors * kLanes<E>) {
      Reducer reducers[kVectors];
      GRADOPS_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        reducers[v].start(arrays, row_result + c + v * kLanes<E>, count,
                          codes(empty ? -1 : first_code));
      }
      const Index first = row_source + width.first * w_axis.source_stride + c;
      for (Index d = 0; d < depth.count; ++d) {
        for (Index h = 0; h < height.count; ++h) {
          Index source = first + d * d_step + h * h_step;
          Ints<E> code = codes(first_code + d * d_code + h * h_code);
          for (Index w = width.count; w > 0; --w, source += w_step, code += w_code) {
            GRADOPS_UNROLL
            for (int v = 0; v < kVectors; ++v) {
              reducers[v].add(arrays, source + v * kLanes<E>, count, code);
            }
          }
        }
      }
      GRADOPS_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        reducers[v].finish(arrays, row_result + c + v * kLanes<E>, count,
                           static_cast<Sum<E>>(row_cells * width.cells));
      }
    }
    row_result += w_axis.result_stride;
  }
}

// Calls visit(depth span, height span, source offset, result offset, cells) for each row of
// results.
template <class Visit>
GRADOPS_INLINE void for_each_span_row(const PoolTile& tile, Visit visit) {
  const auto& axes = tile.axes;
  for (Index n = 0; n < axes[0].spans.size; ++n) {
    for (Index d = 0; d < axes[1].spans.size; ++d) {
      for (Index h = 0; h < axes[2].spans.size; ++h) {
        const Span &batch = axes[0].spans[n], &depth = axes[1].spans[d], &height = axes[2].spans[h];
        const Index source = batch.first * axes[0].source_stride +
                             depth.first * axes[1].source_stride +
                             height.first * axes[2].source_stride;
        const Index result =
            n * axes[0].result_stride + d * axes[1].result_stride + h * axes[2].result_stride;
        visit(depth, height, source, result, batch.cells * depth.cells * height.cells);
      }
    }
  }
}

template <class E, class Reducer>
void reduce_windows(const PoolTile& tile) {
  using Arrays = typename Reducer::Arrays;
  const Arrays arrays{static_cast<decltype(Arrays::source)>(tile.source),
                      static_cast<decltype(Arrays::result)>(tile.result),
                      static_cast<decltype(Arrays::winners)>(tile.winners)};
  const auto whole = [&](Index vectors) { return tile.channels & -(vectors * kLanes<E>); };
  for_each_span_row(
      tile, [&](const Span& depth, const Span& height, Index source, Index result, double cells) {
        const auto reduce = [&]<int kVectors, bool kWhole>(Range channels) {
          if (channels.size() == 0) return;
          reduce_row<E, Reducer, kVectors, kWhole>(tile, arrays, depth, height, source, result,
                                                   cells, channels);
        };
        constexpr int kWide = kWidestPass<Reducer>;
        if constexpr (kWide > 4) reduce.template operator()<kWide, true>({0, whole(kWide)});
        reduce.template operator()<4, true>({kWide > 4 ? whole(kWide) : 0, whole(4)});
        reduce.template operator()<2, true>({whole(4), whole(2)});
        reduce.template operator()<1, true>({whole(2), whole(1)});
        reduce.template operator()<1, false>({whole(1), tile.channels});
      });
}

template <class E, class Code>
using WinnerReducer = MaxReducer<E, Code, true>;
template <class E, class Code>
using ScatterReducer = SumReducer<E, E, SumOf::kWinners, Code>;

template <class E, template <class, class> class Reducer>
void reduce_with_winners(const PoolTile& tile) {
  if (tile.winner_bytes == 1) return reduce_windows<E, Reducer<E, std::uint8_t>>(tile);
  reduce_windows<E, Reducer<E, std::int32_t>>(tile);
}

template <class E>
void max_pool(const PoolTile& tile) {
  if (tile.winner_bytes > 0) return reduce_with_winners<E, WinnerReducer>(tile);
  reduce_windows<E, MaxReducer<E, std::uint8_t, false>>(tile);
}

}  // namespace gradops::GRADOPS_ISA
