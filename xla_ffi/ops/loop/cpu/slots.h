// Moves values between a loop's arrays, of any type, and the floats of its slots.
#pragma once

#include "ops/loop/cpu/interpreter.h"

namespace gradops::GRADOPS_ISA {

using Doubles = Vec<double>;

// Calls visit with a pointer to the array's element at `offset`.
GRADOPS_INLINE void with_elements(const SlotArray& array, Index offset, auto visit) {
  switch (array.type) {
    case LoopType::kBits32:
      return visit(static_cast<float*>(array.data) + offset);
    case LoopType::kBFloat16:
      return visit(static_cast<BFloat16*>(array.data) + offset);
    case LoopType::kFloat16:
      return visit(static_cast<Float16*>(array.data) + offset);
    case LoopType::kBool:
      return visit(static_cast<std::uint8_t*>(array.data) + offset);
  }
}

template <class E>
GRADOPS_INLINE Floats load_values(const E* from, Index count) {
  if constexpr (sizeof(E) == 1) return (Floats)(maths::bits(load(from, count)) != 0);
  return load(from, count);
}

template <class E>
GRADOPS_INLINE void store_values(E* to, Floats values, Index count) {
  store(to, sizeof(E) == 1 ? (Floats)(maths::bits(values) & 1) : values, count);
}

template <class E>
GRADOPS_INLINE Floats load_to_all_lanes(const E* from) {
  if constexpr (sizeof(E) == 4) return maths::all(*from);
  return maths::all(load_values(from, 1)[0]);
}

// Writes whole vectors.
inline void read_array(float* to, const SlotArray& array, Index offset, Index count) {
  with_elements(array, offset, [&](const auto* from) {
    for (Index i = 0; i < count; i += kLanes<float>)
      store(to + i, load_values(from + i, count - i));
  });
}

inline void write_array(const SlotArray& array, Index offset, const float* from, Index count) {
  with_elements(array, offset, [&](auto* to) {
    for (Index i = 0; i < count; i += kLanes<float>)
      store_values(to + i, load(from + i), count - i);
  });
}

GRADOPS_INLINE void fill_tile(float* tile, Floats value) {
  GRADOPS_UNROLL
  for (Index i = 0; i < kTile; i += kLanes<float>) store(tile + i, value);
}

// The part of a plane that a tile covers: the rest of one row, and then whole ones.
struct TileRows {
  Index first_length, length, count;
  // Calls visit(row, begin, end), where rows count from the tile's first.
  GRADOPS_INLINE void for_each(auto visit) const {
    for (Index row = 0, begin = 0, end = first_length; begin < count; begin = end, end += length) {
      visit(row++, begin, min(end, count));
    }
  }
};

// Gives each element of a tile its row's value.
GRADOPS_INLINE void broadcast_along_rows(float* tile, const SlotArray& array, Index offset,
                                         TileRows rows) {
  with_elements(array, offset, [&](const auto* from) {
    rows.for_each([&](Index row, Index begin, Index end) {
      const Floats value = load_to_all_lanes(from + row);
      for (Index i = begin; i < end; i += kLanes<float>) store(tile + i, value);
    });
  });
}

// Along a long row, the sums of a few tiles wait in `pending`, since adding up its lanes is slow.
GRADOPS_INLINE void add_along_rows(double* totals, Index step, const float* tile, TileRows rows,
                                   Floats& pending) {
  constexpr Index kCount = kLanes<float>, kPendingTiles = 16;
  if (rows.first_length >= kTile) {
    Floats even{}, odd{};
    GRADOPS_UNROLL
    for (Index i = 0; i < kTile; i += 2 * kCount) {
      even += load(tile + i), odd += load(tile + i + kCount);
    }
    pending += even + odd;
    // That includes the row's last whole tile.
    if (rows.first_length / kTile % kPendingTiles == 1)
      *totals += sum_lanes(pending), pending = Floats{};
    return;
  }
  rows.for_each([&](Index row, Index begin, Index end) {
    Floats even{}, odd{};
    for (; begin + 2 * kCount <= end; begin += 2 * kCount) {
      even += load(tile + begin), odd += load(tile + begin + kCount);
    }
    for (; begin < end; begin += kCount) even += load(tile + begin, end - begin);
    totals[row * step] += sum_lanes(even + odd);
  });
}

// Adds `count` floats, which go round and round a row of `columns`, to that row's totals.
inline void add_row_copies(double* totals, Index columns, const float* sums, Index count) {
  using Narrow = Lanes<float, kLanes<double>>;
  for (Index c = 0; c < columns; c += kLanes<double>) {
    Doubles total = load(totals + c, columns - c);
    for (Index i = c; i < count; i += columns) {
      total += __builtin_convertvector(read_lanes<Narrow>(sums + i, kLanes<double>), Doubles);
    }
    store(totals + c, total, columns - c);
  }
}

}  // namespace gradops::GRADOPS_ISA
