// Functions of float32 vectors. Each is within 4 units in the last place, and erfc within 8, except
// that results too small to be normal may be zero. NaN and infinities are those of <cmath>.
//
// The coefficients are minimax fits of the relative error.
#pragma once

#include "cpu/simd/convert.h"

namespace gradops::GRADOPS_ISA::maths {

using Floats = Vec<float>;

inline constexpr float kInfinity = __builtin_inff();
// The first has so few bits that its product with an exponent is exact.
inline constexpr float kLn2High = 0x1.62e4p-1f, kLn2Low = 0x1.7f7d1cp-20f;

GRADOPS_INLINE Floats all(float value) { return broadcast<Floats>(value); }
GRADOPS_INLINE FloatBits bits(Floats x) { return (FloatBits)x; }
GRADOPS_INLINE Floats abs(Floats x) { return (Floats)(bits(x) & 0x7fffffff); }
// `magnitude` must not be negative.
GRADOPS_INLINE Floats with_sign_of(Floats x, Floats magnitude) {
  return (Floats)(bits(magnitude) | (bits(x) & 0x80000000));
}

// These two keep a NaN in x.
GRADOPS_INLINE Floats at_least(Floats x, Floats low) {
#if defined(__AVX512F__)
  return _mm512_maskz_max_ps(0xffff, low, x);
#elif defined(__AVX2__)
  return _mm256_max_ps(low, x);
#else
  return low > x ? low : x;
#endif
}
GRADOPS_INLINE Floats at_most(Floats x, Floats high) {
#if defined(__AVX512F__)
  return _mm512_maskz_min_ps(0xffff, high, x);
#elif defined(__AVX2__)
  return _mm256_min_ps(high, x);
#else
  return high < x ? high : x;
#endif
}

// As in IEEE 754 and XLA: a NaN on either side wins, and -0 is less than +0.
GRADOPS_INLINE Floats minimum(Floats a, Floats b) {
  return (Floats)(bits(at_most(a, b)) | bits(at_most(b, a)));
}
GRADOPS_INLINE Floats maximum(Floats a, Floats b) {
  const FloatBits p = bits(at_least(a, b)), q = bits(at_least(b, a));
  return (Floats)(((p | q) & 0x7fffffff) | (p & q));
}

// a * b + c, rounded once where the instruction set can.
GRADOPS_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__) && !defined(GRADOPS_VECTOR_BYTES)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

GRADOPS_INLINE Floats sqrt(Floats x) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(0xffff, x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#elif defined(__aarch64__) && !defined(GRADOPS_VECTOR_BYTES)
  return vsqrtq_f32(x);
#elif defined(__SSE__) && !defined(GRADOPS_VECTOR_BYTES)
  return __builtin_ia32_sqrtps(x);
#else
  for (int i = 0; i < kLanes<float>; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
#endif
}

// The coefficients ascend.
GRADOPS_INLINE Floats polynomial(Floats x, float first, auto... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return all(first);
  } else {
    return multiply_add(polynomial(x, rest...), x, all(first));
  }
}

// x * 2**n, for whole n of at most 250 in magnitude.
GRADOPS_INLINE Floats scaled(Floats x, Floats n) {
#if defined(__AVX512F__)
  return _mm512_maskz_scalef_ps(0xffff, x, n);
#else
  // In two steps, since 2**n itself may be out of range.
  const FloatBits exponents = bits(n + (0x1.8p23f + 2 * 127)), half = exponents >> 1;
  return x * (Floats)(half << 23) * (Floats)((exponents - half) << 23);
#endif
}

// The number (1 + fraction) * 2**exponent.
struct Power {
  Floats exponent, fraction;
  GRADOPS_INLINE Floats value() const { return scaled(1 + fraction, exponent); }
};

// e**(x + tail), for x of at most 150 in magnitude and a tail that is small beside it.
GRADOPS_INLINE Power power_of_e(Floats x, auto... tail) {
  constexpr float kRounder = 0x1.8p23f;
  const Floats n = multiply_add((x + ... + tail), all(0x1.715476p0f), all(kRounder)) - kRounder;
  const Floats r =
      multiply_add(n, all(-kLn2Low), (multiply_add(n, all(-kLn2High), x) + ... + tail));
  const Floats p =
      polynomial(r, 0.49999997f, 0.16666539f, 0.0416672193f, 0.00836717337f, 0.00138823967f);
  return {n, multiply_add(r * r, p, r)};
}

GRADOPS_INLINE Floats exp(Floats x) {
  return power_of_e(at_most(at_least(x, all(-105)), all(89))).value();
}

GRADOPS_INLINE Floats expm1(Floats x) {
  const auto [n, fraction] = power_of_e(at_most(at_least(x, all(-20)), all(89)));
  // Half of the power, since the whole could overflow too soon.
  const Floats half = scaled(all(0.5f), n);
  return x == 0 ? x : n == 0 ? fraction : 2 * multiply_add(half, fraction, half - 0.5f);
}

GRADOPS_INLINE Floats logistic(Floats x) {
  // Within these bounds, 2**n is a normal number or infinite.
  const auto [n, fraction] = power_of_e(at_most(at_least(-x, all(-20)), all(89)));
  const auto power = (Floats)(bits(n + (0x1.8p23f + 127)) << 23);
  return 1 / multiply_add(1 + fraction, power, all(1));
}

GRADOPS_INLINE Floats tanh(Floats x) {
  const auto [n, fraction] = power_of_e(2 * at_most(abs(x), all(10)));
  const Floats power = scaled(all(1), n), less_one = multiply_add(power, fraction, power - 1);
  return with_sign_of(x, less_one / (less_one + 2));
}

GRADOPS_INLINE Floats log(Floats x) {
  // x = (1 + f) * 2**n, where 1 + f is within a factor of the root of two from one.
  const auto exponent = (Ints<float>)(bits(x) - 0x3f3504f3) >> 23;
  const Floats n = __builtin_convertvector(exponent, Floats);
  const Floats f = (Floats)(bits(x) - ((FloatBits)exponent << 23)) - 1;
  const Floats s = f / (2 + f), z = s * s;
  const Floats rest = multiply_add(z, polynomial(z, 0.666667759f, 0.399775267f, 0.298721522f), -f);
  const Floats y = multiply_add(n, all(kLn2High), f + multiply_add(s, rest, n * kLn2Low));
  return x > 0 ? (x < kInfinity ? y : x) : x == 0 ? all(-kInfinity) : all(__builtin_nanf(""));
}

GRADOPS_INLINE Floats log1p(Floats x) {
  const Floats sum = 1 + x, y = log(sum);
  // The second term makes up for the rounding of the sum.
  return sum == 1 ? x : abs(y) < kInfinity ? y + (x - (sum - 1)) / sum : y;
}

GRADOPS_INLINE Floats erfc_of_magnitude(Floats x) {
  const Floats a = at_most(abs(x), all(10.1f));
  // The square in two parts, the first exact: the exponential would magnify its rounding.
  const auto high = (Floats)(bits(a) & 0xfffff000);
  const auto [n, fraction] = power_of_e(-high * high, (high - a) * (high + a));
  const Floats inverse = 1 / (a + 2.5f);
  const Floats ratio =
      inverse * polynomial((1.25f - 0.5f * a) * inverse, 2.5f * 0.42161274f, 2.5f * 0.643721402f,
                           2.5f * 0.726262569f, 2.5f * 0.548014581f, 2.5f * 0.181510732f,
                           2.5f * -0.10778816f, 2.5f * -0.123023458f, 2.5f * 0.0269021057f,
                           2.5f * 0.0646561682f, 2.5f * -0.0293990243f);
  return scaled(multiply_add(ratio, fraction, ratio), n);
}

GRADOPS_INLINE Floats erfc(Floats x) {
  const Floats tail = erfc_of_magnitude(x);
  return x < 0 ? 2 - tail : tail;
}

GRADOPS_INLINE Floats erf(Floats x) {
  const Floats p = polynomial(x * x, 0.128379166f, -0.37612626f, 0.112835854f, -0.0268538129f,
                              0.00518832961f, -0.000801020826f, 7.85390657e-05f);
  return abs(x) < 1 ? x * (1 + p) : with_sign_of(x, 1 - erfc_of_magnitude(x));
}

}  // namespace gradops::GRADOPS_ISA::maths
