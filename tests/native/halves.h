// The half types in plain arithmetic, which shares nothing with the kernels' and suits any
// compiler.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>

#include "common/element.h"

namespace gradops::testing {

// These round to nearest even.
inline Float16 to_float16(float value) {
  constexpr int kInfinity = 0x7c00;
  if (std::isnan(value)) return Float16(0x7fff);
  int bits = std::isinf(value) ? kInfinity : 0;
  if (value != 0 && bits == 0) {
    const int exponent = std::max(std::ilogb(value), -14);
    const float significand = std::nearbyint(std::scalbn(std::abs(value), 10 - exponent));
    bits = std::min(kInfinity, ((exponent + 14) << 10) + int(significand));
  }
  return Float16(bits | std::signbit(value) << 15);
}
inline BFloat16 to_bfloat16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  return BFloat16(value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

inline float widen(BFloat16 half) { return std::bit_cast<float>(std::uint32_t(half) << 16); }
inline float widen(Float16 half) {
  const int bits = int(half), exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float finite =
      exponent ? 0x1p-25f * (1 << exponent % 31) * (1024 + fraction) : 0x1p-24f * fraction;
  const float size = exponent < 31 ? finite : fraction ? NAN : INFINITY;
  return bits >> 15 ? -size : size;
}

}  // namespace gradops::testing
