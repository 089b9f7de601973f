// The points of Winograd's transforms, for vectors of channels.
#pragma once

#include "cpu/simd/vectors.h"

namespace gradops::GRADOPS_ISA {

using Floats = Vec<float>;

// The points at which polynomials are evaluated; the last is infinity. Each has:
//   source(in, out)       products of the distances to all other points, as polynomials
//   evaluate<n>(in, out)  a polynomial with n coefficients, at the points but 0 and infinity
//   combine(in, i)        coefficient i of the transpose of that
//   kScales               one over the product of each point's distances to the others
//   kLargest              the magnitude of those that `is_large` names; the others' is at most 1
template <int kCount>
struct Points;

GRADOPS_INLINE constexpr float power(float base, int exponent) {
  float product = 1;
  for (; exponent > 0; --exponent) product *= base;
  return product;
}

// in[kFirst] + square * in[kFirst + 2] + ..., of n coefficients.
template <int kFirst, int n>
GRADOPS_INLINE Floats every_other(const Floats* in, float square) {
  if constexpr (kFirst + 2 < n) return in[kFirst] + square * every_other<kFirst + 2, n>(in, square);
  return in[kFirst];
}

// A polynomial's values at x and -x.
template <int n>
GRADOPS_INLINE void evaluate_pair(const Floats* in, float x, Floats* out) {
  const Floats even = every_other<0, n>(in, x * x), odd = every_other<1, n>(in, x * x);
  out[0] = even + x * odd, out[1] = even - x * odd;
}

// The share of those two values in coefficient i.
GRADOPS_INLINE Floats combine_pair(const Floats* in, float x, int i) {
  return power(x, i) * (i % 2 ? in[0] - in[1] : in[0] + in[1]);
}

template <>
struct Points<1> {
  static constexpr float kScales[] = {1}, kLargest = 1;
  static constexpr bool is_large(int) { return false; }
  GRADOPS_INLINE static void source(const Floats* in, Floats* out) { out[0] = in[0]; }
};

// 0, 1, -1.
template <>
struct Points<4> {
  static constexpr float kScales[] = {1, 0.5f, 0.5f, 1}, kLargest = 1;
  static constexpr bool is_large(int) { return false; }
  GRADOPS_INLINE static void source(const Floats* in, Floats* out) {
    out[0] = in[0] - in[2];
    out[1] = in[2] + in[1];
    out[2] = in[2] - in[1];
    out[3] = in[3] - in[1];
  }
  template <int n>
  GRADOPS_INLINE static void evaluate(const Floats* in, Floats* out) {
    evaluate_pair<n>(in, 1, out + 1);
  }
  GRADOPS_INLINE static Floats combine(const Floats* in, int i) {
    return combine_pair(in + 1, 1, i);
  }
};

// 0, a, -a, b.
template <>
struct Points<5> {
  static constexpr float a = 0.75f, b = 2, aa = a * a, kLargest = b;
  static constexpr float kScales[] = {1 / (1.0 * aa * b), 1 / (2.0 * aa * (a - b)),
                                      -1 / (2.0 * aa * (a + b)), 1 / (1.0 * b * (b * b - aa)), 1};
  static constexpr bool is_large(int point) { return point == 3; }
  GRADOPS_INLINE static void source(const Floats* in, Floats* out) {
    const Floats high = in[3] - b * in[2], low = in[2] - b * in[1];
    out[3] = in[3] - aa * in[1];
    out[0] = out[3] - b * (in[2] - aa * in[0]);
    out[1] = high + a * low, out[2] = high - a * low;
    out[4] = in[4] - aa * in[2] - b * out[3];
  }
  template <int n>
  GRADOPS_INLINE static void evaluate(const Floats* in, Floats* out) {
    evaluate_pair<n>(in, a, out + 1);
    out[3] = every_other<0, n>(in, b * b) + b * every_other<1, n>(in, b * b);
  }
  GRADOPS_INLINE static Floats combine(const Floats* in, int i) {
    return combine_pair(in + 1, a, i) + power(b, i) * in[3];
  }
};

// 0, a, -a, b, -b. These a and b give a third of the error of the usual 1 and 2.
template <>
struct Points<6> {
  static constexpr float a = 0.625f, b = 1.5f, aa = a * a, bb = b * b, kLargest = b;
  static constexpr float ka = 1 / (2.0 * aa * (aa - bb)), kb = 1 / (2.0 * bb * (bb - aa));
  static constexpr float kScales[] = {1 / (1.0 * aa * bb), ka, ka, kb, kb, 1};
  static constexpr bool is_large(int point) { return point == 3 || point == 4; }
  GRADOPS_INLINE static void source(const Floats* in, Floats* out) {
    const Floats even_a = in[4] - bb * in[2], odd_a = in[3] - bb * in[1];
    const Floats even_b = in[4] - aa * in[2], odd_b = in[3] - aa * in[1];
    out[0] = in[4] - (aa + bb) * in[2] + (aa * bb) * in[0];
    out[1] = even_a + a * odd_a, out[2] = even_a - a * odd_a;
    out[3] = even_b + b * odd_b, out[4] = even_b - b * odd_b;
    out[5] = in[5] - (aa + bb) * in[3] + (aa * bb) * in[1];
  }
  template <int n>
  GRADOPS_INLINE static void evaluate(const Floats* in, Floats* out) {
    evaluate_pair<n>(in, a, out + 1);
    evaluate_pair<n>(in, b, out + 3);
  }
  GRADOPS_INLINE static Floats combine(const Floats* in, int i) {
    return combine_pair(in + 1, a, i) + combine_pair(in + 3, b, i);
  }
};

}  // namespace gradops::GRADOPS_ISA
