// The microkernel, for any instruction set. `Terms` says what one step along the depth does.
#pragma once

#include "cpu/gemm/epilogue.h"
#include "cpu/simd/prefetch.h"

namespace gradops::GRADOPS_ISA {

inline constexpr int kPanelVectors = kRegisters == 32 ? 4 : 2;
// make_panels may give a panel three vectors where it usually has two.
inline constexpr int kWidestPanel = max(kPanelVectors, 3);

// As many rows as the vector registers hold, up to as many as general registers can point to.
GRADOPS_INLINE constexpr int tile_rows(Index vectors) {
  return kRegisters == 32 ? (vectors == 4 ? 6 : 8) : (vectors == 1 ? 8 : 12 / vectors);
}

// Makes the compiler forget what it knows of a value. From one that steps evenly it would derive
// a counter for every address, and it has no registers for those.
template <class T>
GRADOPS_INLINE void hide(T& value) {
  asm("" : "+r"(value));
}

// One term for each sum of a register tile.
template <class P, int kRows, int kVectors>
GRADOPS_INLINE void add_products(Vec<P> (&sums)[kRows][kVectors], const P* a,
                                 const Index (&rows)[kRows], const P* b) {
  using T = Sum<P>;
  Vec<T> weights[kVectors];
  GRADOPS_UNROLL
  for (int v = 0; v < kVectors; ++v) weights[v] = load(b + v * kLanes<T>);
  GRADOPS_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const T value = load_one(a + rows[r]);
    GRADOPS_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[r][v] += weights[v] * value;
  }
}

template <class P>
struct SingleTerms {
  using Packed = P;
  static constexpr int kPerStep = 1;
  GRADOPS_INLINE static void add(auto& sums, const P* a, const auto& rows, const P* b) {
    add_products(sums, a, rows, b);
  }
};

// One register tile of a product, from row `first` on.
template <class Terms, bool kIsPacked, int kVectors>
GRADOPS_INLINE void multiply_tile(const Product& p, Index first) {
  using P = typename Terms::Packed;
  using T = Sum<P>;
  constexpr int kRows = tile_rows(kVectors), kWidth = kVectors * kLanes<T>;
  Vec<T> sums[kRows][kVectors];
  Index rows[kRows];
  GRADOPS_UNROLL
  for (int r = 0; r < kRows; ++r) {
    rows[r] = p.rows[first + r];
    GRADOPS_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[r][v] = Vec<T>{};
  }
  const P* b = static_cast<const P*>(p.b);
  const Index a_step = p.a_step * Terms::kPerStep;
  const Index b_step = kIsPacked ? kWidth * Terms::kPerStep : p.b_step;
  const TermRun* run = p.runs.begin();
  std::uintptr_t line = p.ahead->next;
  const Index line_step = p.ahead->step;
  do {
    const P* a = static_cast<const P*>(p.a) + run->offset;
    const P* const end = b + run->length * kWidth;
    Index left = run->length;
#pragma GCC unroll 2
    do {
      prefetch(line);
      Terms::add(sums, a, rows, b);
      a += a_step, b += b_step, line += line_step, --left;
      hide(a);
      if (!kIsPacked) hide(b), hide(line);
    } while (kIsPacked ? b != end : left != 0);
  } while (++run != p.runs.end());
  p.ahead->reached(line);
  hide(first);
  if (p.earlier) {
    const T* const earlier = static_cast<const T*>(p.earlier) + first * kWidth;
    GRADOPS_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) {
      sums[i / kVectors][i % kVectors] += load(earlier + i * kLanes<T>);
    }
  }
  if (const TileEpilogue<T> epilogue = p.epilogue; !epilogue.does_nothing()) {
    GRADOPS_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const VectorEpilogue<T> finish = epilogue.across(v * kLanes<T>);
      GRADOPS_UNROLL
      for (int r = 0; r < kRows; ++r) sums[r][v] = finish(sums[r][v]);
    }
  }
  const auto store_rows = [&](auto row_of, Index last_lanes) __attribute__((always_inline)) {
    GRADOPS_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const auto row = row_of(r);
      GRADOPS_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        store(row + v * kLanes<T>, sums[r][v], v + 1 < kVectors ? kLanes<T> : last_lanes);
      }
    }
  };
  if (!p.c_rows) {
    T* const c = static_cast<T*>(p.c) + first * kWidth;
    return store_rows([c](Index r) { return c + r * kWidth; }, kLanes<T>);
  }
  const auto listed = [c = static_cast<P*>(p.c), c_rows = p.c_rows + first](Index r) {
    return c + c_rows[r];
  };
  if (p.columns == kWidth) {
    store_rows(listed, kLanes<T>);
  } else {
    store_rows(listed, p.columns & (kLanes<T> - 1));
  }
}

template <class Terms, bool kIsPacked, int kVectors>
[[gnu::noinline]] void multiply_tiles(const Product& p, Index row_count) {
  for (Index r = 0; r < row_count; r += tile_rows(kVectors)) {
    hide(r);
    multiply_tile<Terms, kIsPacked, kVectors>(p, r);
  }
}

template <class Terms, int kVectors = kWidestPanel>
void multiply_rows(const Product& p, Index row_count, Index vectors) {
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) return multiply_rows<Terms, kVectors - 1>(p, row_count, vectors);
  }
  // A step that is not compiled in takes a register, which the tallest tiles cannot spare.
  if constexpr (Terms::kPerStep == 1) {
    if (p.b_step != kVectors * kLanes<typename Terms::Packed>)
      return multiply_tiles<Terms, false, kVectors>(p, row_count);
  }
  multiply_tiles<Terms, true, kVectors>(p, row_count);
}

}  // namespace gradops::GRADOPS_ISA
