// Many small products of plain matrices, one after another.
#pragma once

#include "cpu/gemm/microkernel.h"

namespace gradops::GRADOPS_ISA {

// Cache lines to fetch in the course of a product.
struct LineStream {
  const char* next;
  Index step;  // in bytes, for each term
};

// `tiles` register tiles, one below the other.
template <int kRows, int kVectors, bool kTransposesA>
[[gnu::noinline]] void multiply_column(const BatchedProduct& p, const float* a, const float* b,
                                       float* c, Index tiles, LineStream& stream) {
  const Index a_pitch = p.a.layout.pitch, b_pitch = p.b.layout.pitch;
  const Index row_step = kTransposesA ? 1 : a_pitch, a_step = kTransposesA ? a_pitch : 1;
  const float* const end = b + p.depth * b_pitch;
  Index rows[kRows];
  GRADOPS_UNROLL
  for (int r = 0; r < kRows; ++r) rows[r] = r * row_step;
  const char* line = stream.next;
  const Index line_step = stream.step;
  for (; tiles > 0; --tiles, a += kRows * row_step) {
    Vec<float> sums[kRows][kVectors];
    GRADOPS_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) sums[i / kVectors][i % kVectors] = Vec<float>{};
    const float *left = a, *right = b;
#pragma GCC unroll 2
    do {
      __builtin_prefetch(line, 0, 2);
      line += line_step;
      add_products(sums, left, rows, right);
      left += a_step;
      asm("" : "+r"(left));
      right += b_pitch;
    } while (right != end);
    const bool adds = p.adds;
    const Index c_pitch = p.c.layout.pitch;
    GRADOPS_UNROLL
    for (int r = 0; r < kRows; ++r, c += c_pitch) {
      GRADOPS_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        float* const to = c + v * kLanes<float>;
        store(to, adds ? sums[r][v] + load(to) : sums[r][v]);
      }
    }
  }
  stream.next = line;
}

// Tiles of 12 or 6 rows, then of 4, which between them make any even number from 4 on.
template <bool kTransposesA, int kVectors = kPanelVectors>
GRADOPS_INLINE void multiply_panel(const BatchedProduct& p, const float* a, const float* b,
                                   float* c, Index vectors, LineStream& stream) {
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) {
      return multiply_panel<kTransposesA, kVectors - 1>(p, a, b, c, vectors, stream);
    }
  }
  // A tile needs registers for its sums, for a row of b, and for a value of a.
  constexpr int kRows = kVectors * 12 + kVectors + 1 < kRegisters ? 12 : 6;
  Index sixes = max(4, round_up(p.rows, 2)) / 6, rest = max(4, round_up(p.rows, 2)) % 6;
  if (rest == 2) --sixes, rest = 8;
  const auto run = [&]<int kHeight>(Index tiles) {
    if (tiles == 0) return;
    multiply_column<kHeight, kVectors, kTransposesA>(p, a, b, c, tiles, stream);
    a += tiles * kHeight * (kTransposesA ? 1 : p.a.layout.pitch);
    c += tiles * kHeight * p.c.layout.pitch;
  };
  if constexpr (kRows == 12) {
    run.template operator()<12>(sixes / 2);
    sixes %= 2;
  }
  run.template operator()<6>(sixes);
  run.template operator()<4>(rest / 4);
}

inline void multiply_batch(const BatchedProduct& p) {
  constexpr Index kWide = kPanelVectors * kLanes<float>;
  const Index terms = ceil_div(p.columns, kWide) * ceil_div(p.rows, 6) * p.depth;
  for (Index i = 0; i < p.count; ++i) {
    const float* const a = p.a.data + i * p.a.layout.matrix_step;
    const float* const b = p.b.data + i * p.b.layout.matrix_step;
    float* const c = p.c.data + i * p.c.layout.matrix_step;
    // The rows of a panel are far apart, so the hardware does not fetch the next b by itself.
    const Index b_bytes = p.b.layout.matrix_step * sizeof(float);
    LineStream stream{reinterpret_cast<const char*>(b) + b_bytes, ceil_div(b_bytes, terms)};
    for (Index column = 0; column < p.columns; column += kWide) {
      const Index vectors = ceil_div(p.columns - column, kLanes<float>);
      (p.transposes_a ? multiply_panel<true>(p, a, b + column, c + column, vectors, stream)
                      : multiply_panel<false>(p, a, b + column, c + column, vectors, stream));
    }
  }
}

}  // namespace gradops::GRADOPS_ISA
