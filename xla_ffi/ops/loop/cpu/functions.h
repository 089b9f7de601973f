// A loop's operations in terms of primitive steps, for the interpreter and generated code alike.
//
// Each function is within 4 units in the last place, and erfc within 8, except that results too
// small to be normal may be zero. NaN and infinities are those of <cmath>. The coefficients are
// minimax fits of the relative error.
#pragma once

#include "ops/loop/call.h"
#include "ops/loop/cpu/numbers.h"

namespace gradops {

template <class Executor>
struct Functions {
  using F = Number<Executor>;

  template <Operation kOperation>
  GRADOPS_INLINE static F apply(F x, [[maybe_unused]] F y, [[maybe_unused]] F z) {
    using enum Operation;
    if constexpr (kOperation == kNegate) return -x;
    if constexpr (kOperation == kAbs) return abs(x);
    if constexpr (kOperation == kSqrt) return F::template step<Step::kSquareRoot>(x);
    if constexpr (kOperation == kExp) return exp(x);
    if constexpr (kOperation == kExpm1) return expm1(x);
    if constexpr (kOperation == kLog) return log(x);
    if constexpr (kOperation == kLog1p) return log1p(x);
    if constexpr (kOperation == kLogistic) return logistic(x);
    if constexpr (kOperation == kTanh) return tanh(x);
    if constexpr (kOperation == kErf) return erf(x);
    if constexpr (kOperation == kErfc) return erfc(x);
    if constexpr (kOperation == kRoundToBFloat16) return round_to_bfloat16(x);
    if constexpr (kOperation == kRoundToFloat16) return F::template step<Step::kRoundToFloat16>(x);
    if constexpr (kOperation == kNot) return x ^ F::of_bits(0xffffffff);
    if constexpr (kOperation == kAdd) return x + y;
    if constexpr (kOperation == kSubtract) return x - y;
    if constexpr (kOperation == kMultiply) return x * y;
    if constexpr (kOperation == kDivide) return x / y;
    if constexpr (kOperation == kMaximum) return maximum(x, y);
    if constexpr (kOperation == kMinimum) return at_most(x, y) | at_most(y, x);
    if constexpr (kOperation == kEqual) return equal(x, y);
    if constexpr (kOperation == kLess) return less(x, y);
    if constexpr (kOperation == kLessOrEqual) return less_or_equal(x, y);
    if constexpr (kOperation == kAnd) return x & y;
    if constexpr (kOperation == kOr) return x | y;
    if constexpr (kOperation == kSelect) return select(x, z, y);
    if constexpr (kOperation == kThreefry) return threefry(x, y, z);
    if constexpr (kOperation == kUniform) return (x >> 9 | F(1)) - 1;
    if constexpr (kOperation == kAddIntegers) return add_integers(x, y);
  }

  GRADOPS_INLINE static F abs(F x) { return x & F::of_bits(0x7fffffff); }

  // To nearest even.
  GRADOPS_INLINE static F round_to_bfloat16(F x) {
    const F up = add_integers(add_integers(x, F::of_bits(0x7fff)), (x >> 16) & F::of_bits(1));
    return select(equal(x, x), up, x | F::of_bits(0x400000)) & F::of_bits(0xffff0000);
  }

 private:
  static constexpr float kInfinity = __builtin_inff();
  // The first has so few bits that its product with an exponent is exact.
  static constexpr float kLn2High = 0x1.62e4p-1f, kLn2Low = 0x1.7f7d1cp-20f;
  // To add this rounds to a whole number, which is then in the low bits.
  static constexpr float kRounder = 0x1.8p23f;

  // `magnitude` must not be negative.
  GRADOPS_INLINE static F with_sign_of(F x, F magnitude) {
    return magnitude | (x & F::of_bits(0x80000000));
  }

  // As in IEEE 754 and XLA, and as the minimum: a NaN on either side wins, and -0 is less than +0.
  GRADOPS_INLINE static F maximum(F a, F b) {
    const F p = at_least(a, b), q = at_least(b, a);
    return abs(p | q) | (p & q);
  }

  // Threefry-2x32 with 20 rounds (Salmon et al., 2011), of the words 0 and `counter`. Its two
  // results are joined as JAX joins them.
  GRADOPS_INLINE static F threefry(F first, F second, F counter) {
    constexpr int kRotations[] = {13, 15, 26, 6, 17, 29, 16, 24};
    const F keys[] = {first, second, first ^ second ^ F::of_bits(0x1bd11bda)};
    F a = first, b = add_integers(counter, second);
#pragma GCC unroll 20
    for (int round = 1; round <= 20; ++round) {
      const int bits = kRotations[(round - 1) % 8], turn = round / 4;
      a = add_integers(a, b), b = (b << bits | b >> (32 - bits)) ^ a;
      if (round % 4 != 0) continue;
      a = add_integers(a, keys[turn % 3]);
      b = add_integers(b, add_integers(keys[(turn + 1) % 3], F::of_bits(turn)));
    }
    return a ^ b;
  }

  // The coefficients ascend.
  GRADOPS_INLINE static F polynomial(F x, float first, auto... rest) {
    if constexpr (sizeof...(rest) == 0) {
      return first;
    } else {
      return multiply_add(polynomial(x, rest...), x, first);
    }
  }

  // x * 2**n, for whole n of at most 250 in magnitude. In two steps, as 2**n may be out of range.
  GRADOPS_INLINE static F scaled(F x, F n) {
    const F exponents = n + (kRounder + 2 * 127), half = exponents >> 1;
    return x * (half << 23) * (subtract_integers(exponents, half) << 23);
  }

  // 2**n, for whole n from -126 to 128, which gives infinity.
  GRADOPS_INLINE static F power_of_two(F n) { return (n + (kRounder + 127)) << 23; }

  // The number (1 + fraction) * 2**exponent.
  struct Power {
    F exponent, fraction;
  };

  // e**(x + tail), for x of at most 150 in magnitude and a tail that is small beside it.
  GRADOPS_INLINE static Power power_of_e(F x, auto... tail) {
    const F n = multiply_add((x + ... + tail), 0x1.715476p0f, kRounder) - kRounder;
    const F r = multiply_add(n, -kLn2Low, (multiply_add(n, -kLn2High, x) + ... + tail));
    const F p =
        polynomial(r, 0.49999997f, 0.16666539f, 0.0416672193f, 0.00836717337f, 0.00138823967f);
    return {n, multiply_add(r * r, p, r)};
  }

  GRADOPS_INLINE static F exp(F x) {
    const auto [n, fraction] = power_of_e(at_most(at_least(x, -105), 89));
    return scaled(1 + fraction, n);
  }

  GRADOPS_INLINE static F expm1(F x) {
    const auto [n, fraction] = power_of_e(at_most(at_least(x, -20), 89));
    // Half of the power, since the whole could overflow too soon.
    const F half = power_of_two(n - 1);
    const F large = 2 * multiply_add(half, fraction, half - 0.5f);
    return select(equal(x, 0), x, select(equal(n, 0), fraction, large));
  }

  GRADOPS_INLINE static F logistic(F x) {
    const auto [n, fraction] = power_of_e(at_most(at_least(-x, -20), 89));
    return 1 / multiply_add(1 + fraction, power_of_two(n), 1);
  }

  GRADOPS_INLINE static F tanh(F x) {
    const auto [n, fraction] = power_of_e(2 * at_most(abs(x), 10));
    const F power = power_of_two(n), less_one = multiply_add(power, fraction, power - 1);
    return with_sign_of(x, less_one / (less_one + 2));
  }

  GRADOPS_INLINE static F log(F x) {
    // x = (1 + f) * 2**n, where 1 + f is within a factor of the root of two from one.
    const F exponent =
        subtract_integers(x, F::of_bits(0x3f3504f3)).template shifted<Step::kShiftRightSigned>(23);
    const F n = F::template step<Step::kFromInteger>(exponent);
    const F f = subtract_integers(x, exponent << 23) - 1;
    const F s = f / (2 + f), z = s * s;
    const F rest = multiply_add(z, polynomial(z, 0.666667759f, 0.399775267f, 0.298721522f), -f);
    const F y = multiply_add(n, kLn2High, f + multiply_add(s, rest, n * kLn2Low));
    const F otherwise = select(equal(x, 0), -kInfinity, __builtin_nanf(""));
    return select(less(0, x), select(less(x, kInfinity), y, x), otherwise);
  }

  GRADOPS_INLINE static F log1p(F x) {
    const F sum = 1 + x, y = log(sum);
    // The second term makes up for the rounding of the sum.
    const F corrected = y + (x - (sum - 1)) / sum;
    return select(equal(sum, 1), x, select(less(abs(y), kInfinity), corrected, y));
  }

  GRADOPS_INLINE static F erfc_of_magnitude(F x) {
    const F a = at_most(abs(x), 10.1f);
    // The square in two parts, the first exact: the exponential would magnify its rounding.
    const F high = a & F::of_bits(0xfffff000);
    const auto [n, fraction] = power_of_e(-high * high, (high - a) * (high + a));
    const F inverse = 1 / (a + 2.5f);
    const F ratio =
        inverse * polynomial((1.25f - 0.5f * a) * inverse, 2.5f * 0.42161274f, 2.5f * 0.643721402f,
                             2.5f * 0.726262569f, 2.5f * 0.548014581f, 2.5f * 0.181510732f,
                             2.5f * -0.10778816f, 2.5f * -0.123023458f, 2.5f * 0.0269021057f,
                             2.5f * 0.0646561682f, 2.5f * -0.0293990243f);
    // The ratio is at most 1, so a power that is too small to be normal may as well be zero.
    return multiply_add(ratio, fraction, ratio) * power_of_two(at_least(n, -127));
  }

  GRADOPS_INLINE static F erfc(F x) {
    const F tail = erfc_of_magnitude(x);
    return select(less(x, 0), 2 - tail, tail);
  }

  GRADOPS_INLINE static F erf(F x) {
    const F p = polynomial(x * x, 0.128379166f, -0.37612626f, 0.112835854f, -0.0268538129f,
                           0.00518832961f, -0.000801020826f, 7.85390657e-05f);
    return select(less(abs(x), 1), x * (1 + p), with_sign_of(x, 1 - erfc_of_magnitude(x)));
  }
};

// Calls visit.operator()<operation>(), for one that takes values.
template <Operation kFirst = Operation::kNegate, Operation kLast = Operation::kAddIntegers>
GRADOPS_INLINE void with_operation(Operation operation, auto&& visit) {
  constexpr int kMiddle = (static_cast<int>(kFirst) + static_cast<int>(kLast)) / 2;
  if constexpr (kFirst == kLast) {
    visit.template operator()<kFirst>();
  } else if (operation <= Operation{kMiddle}) {
    with_operation<kFirst, Operation{kMiddle}>(operation, visit);
  } else {
    with_operation<Operation{kMiddle + 1}, kLast>(operation, visit);
  }
}

}  // namespace gradops
