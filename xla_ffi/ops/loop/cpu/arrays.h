// Moves values between a loop's arrays, of any type, and floats.
#pragma once

#include "cpu/simd/convert.h"
#include "ops/loop/call.h"

namespace gradops::GRADOPS_ISA {

using Floats = Vec<float>;

// Calls visit with a pointer to the array's element at `offset`.
GRADOPS_INLINE void with_elements(void* data, LoopType type, Index offset, auto visit) {
  switch (type) {
    case LoopType::kBits32:
      return visit(static_cast<float*>(data) + offset);
    case LoopType::kBFloat16:
      return visit(static_cast<BFloat16*>(data) + offset);
    case LoopType::kFloat16:
      return visit(static_cast<Float16*>(data) + offset);
    case LoopType::kBool:
      return visit(static_cast<std::uint8_t*>(data) + offset);
  }
}

// Writes whole vectors.
inline void read_array(float* to, void* data, LoopType type, Index offset, Index count) {
  with_elements(data, type, offset, [&](const auto* from) {
    const auto keep = [&](Index i, Floats values) {
      store(to + i, sizeof *from == 1 ? (Floats)((FloatBits)values != 0) : values);
    };
    Index i = 0;
    for (; i + kLanes<float> <= count; i += kLanes<float>) keep(i, load(from + i));
    if (i < count) keep(i, load(from + i, count - i));
  });
}

// Reads whole vectors.
inline void write_array(void* data, LoopType type, Index offset, const float* from, Index count) {
  with_elements(data, type, offset, [&](auto* to) {
    for (Index i = 0; i < count; i += kLanes<float>) {
      const Floats values = load(from + i);
      store(to + i, sizeof *to == 1 ? (Floats)((FloatBits)values >> 31) : values, count - i);
    }
  });
}

// What a result starts from, and how it takes in a term. Among maxima a NaN wins, and +0 beats -0.
GRADOPS_INLINE float identity(bool is_maximum) { return is_maximum ? -__builtin_inff() : 0; }

template <class T>
GRADOPS_INLINE T reduced(T total, T term, bool is_maximum) {
  if (!is_maximum) return total + term;
  return total != total || total > term || (total == term && __builtin_signbit(term)) ? total
                                                                                      : term;
}

// Writes whole vectors, and keeps every bit.
GRADOPS_INLINE void fill_bits(float* to, const float* value, Index count) {
  const auto values = (Floats)(FloatBits{} + __builtin_bit_cast(std::uint32_t, *value));
  for (Index i = 0; i < count; i += kLanes<float>) store(to + i, values);
}

}  // namespace gradops::GRADOPS_ISA
