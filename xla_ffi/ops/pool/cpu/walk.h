// Pools and their gradients: walks over the windows, with channels in the lanes and, where they
// leave some empty, neighbours along the width.
#pragma once

#include "cpu/simd/matrix.h"
#include "ops/pool/cpu/reducers.h"

namespace gradops::GRADOPS_ISA {

// The most vectors of channels that are reduced at once.
// Wide layers are mostly averaged over large windows. There, only long reads from each pixel let
// the hardware prefetch.
template <class Reducer>
inline constexpr int kMostVectors = 4;
template <class E>
inline constexpr int kMostVectors<SumReducer<E, E, SumOf::kAllDivided>> = kRegisters / 2;

// A gradient mostly waits for the lines that it writes.
inline constexpr Index kResultsAheadBytes = 2048;

// The windows of one row of results: how many cells they have along the depth and the height, and
// what a step along each axis adds to a cell's offset and to its code.
struct SpanRow {
  Index depth, depth_step, depth_code, height, height_step, height_code, width_step, width_code;
  Index source, result, code;
  double cells;
};

// One row of results, for kVectors vectors of channels at a time.
template <class E, class Reducer, int kVectors, bool kWhole>
[[gnu::noinline]] void reduce_row(const PoolAxis& axis, const typename Reducer::Arrays arrays,
                                  const SpanRow& shared_row, Range places, Range channels) {
  const SpanRow row = shared_row;
  const Index count = kWhole ? kLanes<E> : channels.size();
  const Index source_stride = axis.source_stride, result_stride = axis.result_stride;
  const auto codes = [](Index code) { return broadcast<Ints<E>>(static_cast<LaneInt<E>>(code)); };
  const Ints<E> width_code = codes(row.width_code);
  Index result = row.result + places.begin * result_stride;
  for (const Span width : axis.spans.slice(places)) {
    const bool empty = row.depth == 0 || row.height == 0 || width.count == 0;
    const Index first_code = row.code + width.code;
    for (Index c = channels.begin; c < channels.end; c += kVectors * kLanes<E>) {
      Reducer reducers[kVectors];
      GRADOPS_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        if (Reducer::kIsBackward && v * kVectorBytes % kCacheLine == 0) {
          prefetch(address_of(arrays.result, result + c + v * kLanes<E>) + kResultsAheadBytes);
        }
        reducers[v].start(arrays, result + c + v * kLanes<E>, count,
                          codes(empty ? -1 : first_code));
      }
      const Index first = row.source + width.first * source_stride + c;
      for (Index d = 0; d < row.depth; ++d) {
        for (Index h = 0; h < row.height; ++h) {
          Index source = first + d * row.depth_step + h * row.height_step;
          Ints<E> code = codes(first_code + d * row.depth_code + h * row.height_code);
          for (Index w = width.count; w > 0; --w, source += row.width_step, code += width_code) {
            GRADOPS_UNROLL
            for (int v = 0; v < kVectors; ++v) {
              const Index at = source + v * kLanes<E>;
              reducers[v].add(arrays, load(arrays.source + at, count), at, count, code);
            }
          }
        }
      }
      GRADOPS_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        reducers[v].finish(arrays, result + c + v * kLanes<E>, count,
                           static_cast<Sum<E>>(row.cells * width.cells));
      }
    }
    result += result_stride;
  }
}

template <class Visit>
GRADOPS_INLINE void for_each_span_row(const PoolTile& tile, Visit visit) {
  const auto& axes = tile.axes;
  SpanRow row{};
  row.depth_step = axes[1].source_step(), row.depth_code = axes[1].code_step;
  row.height_step = axes[2].source_step(), row.height_code = axes[2].code_step;
  row.width_step = axes[3].source_step(), row.width_code = axes[3].code_step;
  for (Index n = 0; n < axes[0].spans.size; ++n) {
    for (Index d = 0; d < axes[1].spans.size; ++d) {
      for (Index h = 0; h < axes[2].spans.size; ++h) {
        const Span &batch = axes[0].spans[n], &depth = axes[1].spans[d], &height = axes[2].spans[h];
        row.depth = depth.count, row.height = height.count;
        row.source = batch.first * axes[0].source_stride + depth.first * axes[1].source_stride +
                     height.first * axes[2].source_stride;
        row.result =
            n * axes[0].result_stride + d * axes[1].result_stride + h * axes[2].result_stride;
        row.code = depth.code + height.code;
        row.cells = batch.cells * depth.cells * height.cells;
        visit(row);
      }
    }
  }
}

// The cells of one window in row-major order, as one list.
template <class E>
struct WindowCells {
  Index count = 0, offsets[kMostListedCells];
  LaneInt<E> codes[kMostListedCells];

  GRADOPS_INLINE void list(const SpanRow& row, const Span& width, Index channels) {
    count = 0;
    codes[0] = -1;
    for (Index d = 0; d < row.depth; ++d) {
      for (Index h = 0; h < row.height; ++h) {
        for (Index w = 0; w < width.count; ++w, ++count) {
          offsets[count] = width.first * channels + d * row.depth_step + h * row.height_step +
                           w * row.width_step;
          codes[count] = static_cast<LaneInt<E>>(row.code + width.code + d * row.depth_code +
                                                 h * row.height_code + w * row.width_code);
        }
      }
    }
  }

  // Two vectors of results, whose windows start at `sources` and have their lanes kSpacing apart.
  template <int kSpacing, class Reducer>
  GRADOPS_INLINE void reduce(Reducer (&reducers)[2], const typename Reducer::Arrays& arrays,
                             const Index (&sources)[2], const Index (&results)[2]) const {
    GRADOPS_UNROLL
    for (int v = 0; v < 2; ++v)
      reducers[v].start(arrays, results[v], kLanes<E>, broadcast<Ints<E>>(codes[0]));
    for (Index i = 0; i < count; ++i) {
      GRADOPS_UNROLL
      for (int v = 0; v < 2; ++v) {
        const Index at = sources[v] + offsets[i];
        reducers[v].add(arrays, load_spaced<kSpacing>(arrays.source + at, kLanes<E>), at, kLanes<E>,
                        broadcast<Ints<E>>(codes[i]));
      }
    }
  }
};

// The uniform windows of every row of a tile. The last vectors overlap those before them.
template <class E, class Reducer, int kStride>
[[gnu::noinline]] void reduce_uniform_windows(const PoolTile& tile,
                                              const typename Reducer::Arrays arrays, Range places) {
  constexpr int kCount = kLanes<E>;
  // A gradient at stride 2 has two kinds of window, which alternate.
  constexpr int kKinds = Reducer::kIsBackward ? kStride : 1, kSpacing = kStride / kKinds;
  const Span* const widths = &tile.axes[kWidth].spans[places.begin];
  const Index last = places.size() * tile.channels / kKinds - kCount;
  // Rows often take turns between two kinds too. A key tells which row a list was made for.
  WindowCells<E> listed[2][kKinds];
  Index keys[2][3] = {{-1}, {-1}}, turn = 0;
  for_each_span_row(tile, [&](const SpanRow& row) __attribute__((always_inline)) {
    auto& cells = listed[turn ^= 1];
    Index* const key = keys[turn];
    if (key[0] != row.depth || key[1] != row.height || key[2] != row.code) {
      key[0] = row.depth, key[1] = row.height, key[2] = row.code;
      for (int kind = 0; kind < kKinds; ++kind) cells[kind].list(row, widths[kind], tile.channels);
    }
    const auto divisor = static_cast<Sum<E>>(row.cells * widths->cells);
    for (Index i = 0; i < last + kCount; i += 2 * kCount) {
      const Index at[] = {min(i, last), min(i + kCount, last)},
                  first = row.result + places.begin * tile.channels;
      const Index sources[] = {row.source + at[0] * kSpacing, row.source + at[1] * kSpacing};
      const Index results[] = {first + at[0] * kKinds, first + at[1] * kKinds};
      Reducer reducers[kKinds][2];
      GRADOPS_UNROLL
      for (int kind = 0; kind < kKinds; ++kind)
        cells[kind].template reduce<kSpacing>(reducers[kind], arrays, sources, results);
      GRADOPS_UNROLL
      for (int v = 0; v < 2; ++v) {
        if constexpr (kKinds == 1) {
          reducers[0][v].finish(arrays, results[v], kCount, divisor);
        } else {
          prefetch(address_of(arrays.result, results[v]) + kResultsAheadBytes);
          store_interleaved(arrays.result + results[v], reducers[0][v].sum, reducers[1][v].sum);
        }
      }
    }
  });
}

template <class E, class Reducer>
void reduce_windows(const PoolTile& tile) {
  using Arrays = typename Reducer::Arrays;
  const Arrays arrays{static_cast<decltype(Arrays::source)>(tile.source),
                      static_cast<decltype(Arrays::result)>(tile.result),
                      static_cast<decltype(Arrays::winners)>(tile.winners)};
  const PoolAxis& axis = tile.axes[kWidth];
  const UniformWindows uniform = tile.channels % kLanes<E> != 0
                                     ? find_uniform_windows(tile, Reducer::kIsBackward, kLanes<E>)
                                     : UniformWindows{};
  if (uniform.places.size() > 0) {
    (uniform.stride == 1 ? reduce_uniform_windows<E, Reducer, 1>
                         : reduce_uniform_windows<E, Reducer, 2>)(tile, arrays, uniform.places);
    if (uniform.places.size() == axis.spans.size) return;
  }
  // The channels that fill groups of this many vectors.
  const auto whole = [&](Index vectors) { return tile.channels & -(vectors * kLanes<E>); };

  for_each_span_row(tile, [&](const SpanRow& row) {
    const auto reduce = [&]<int kVectors, bool kWhole>(Range channels, Range places) {
      if (channels.size() == 0 || places.size() == 0) return;
      reduce_row<E, Reducer, kVectors, kWhole>(axis, arrays, row, places, channels);
    };
    constexpr int kMost = kMostVectors<Reducer>;
    // The windows before the uniform ones, and those after.
    for (int side = uniform.places.size() > 0 ? 0 : 1; side < 2; ++side) {
      const Range rest =
          side ? Range{uniform.places.end, axis.spans.size} : Range{0, uniform.places.begin};
      if constexpr (kMost > 4) reduce.template operator()<kMost, true>({0, whole(kMost)}, rest);
      reduce.template operator()<4, true>({kMost > 4 ? whole(kMost) : 0, whole(4)}, rest);
      reduce.template operator()<2, true>({whole(4), whole(2)}, rest);
      reduce.template operator()<1, true>({whole(2), whole(1)}, rest);
      reduce.template operator()<1, false>({whole(1), tile.channels}, rest);
    }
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
