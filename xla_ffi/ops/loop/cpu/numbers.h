// The few primitive steps of which all of a loop's operations are made.
//
// A Number is 32 bits in each lane. Its Executor either computes the steps (interpreter.h) or
// writes them down for the code generator (trace.cc).
#pragma once

#include "common/arithmetic.h"

namespace gradops {

// clang-format off
enum class Step {
  kAdd, kSubtract, kMultiply, kDivide, kSquareRoot,
  kMultiplyAdd,        // rounded once, where the instruction set can
  kAtLeast, kAtMost,   // of x and a bound. They give x if the two are equal, or x is NaN.
  kEqual, kLess, kLessOrEqual,
  kSelect,             // by the sign of a mask: the value if it is set, and the value if not
  kAnd, kOr, kXor, kAddIntegers, kSubtractIntegers, kFromInteger,
  kShiftLeft, kShiftRight, kShiftRightSigned,
  kRoundToFloat16,
};
// clang-format on

template <class Executor>
struct Number {
  using Value = typename Executor::Value;
  Value value;

  GRADOPS_INLINE Number(float number)
      : value(of_bits(__builtin_bit_cast(unsigned, number)).value) {}
  GRADOPS_INLINE static Number of(Value value) { return Number(value, 0); }
  GRADOPS_INLINE static Number of_bits(std::uint32_t bits) { return of(Executor::constant(bits)); }

  template <Step kStep>
  GRADOPS_INLINE static Number step(auto... numbers) {
    return of(Executor::template step<kStep>(numbers.value...));
  }
  template <Step kStep>
  GRADOPS_INLINE Number shifted(int bits) const {
    return of(Executor::template shift<kStep>(value, bits));
  }

#define GRADOPS_OF_TWO(name, kStep) \
  GRADOPS_INLINE friend Number name(Number a, Number b) { return step<Step::kStep>(a, b); }
  GRADOPS_OF_TWO(operator+, kAdd)
  GRADOPS_OF_TWO(operator-, kSubtract)
  GRADOPS_OF_TWO(operator*, kMultiply)
  GRADOPS_OF_TWO(operator/, kDivide)
  GRADOPS_OF_TWO(operator&, kAnd)
  GRADOPS_OF_TWO(operator|, kOr)
  GRADOPS_OF_TWO(operator^, kXor)
  GRADOPS_OF_TWO(equal, kEqual)
  GRADOPS_OF_TWO(less, kLess)
  GRADOPS_OF_TWO(less_or_equal, kLessOrEqual)
  GRADOPS_OF_TWO(at_least, kAtLeast)
  GRADOPS_OF_TWO(at_most, kAtMost)
  GRADOPS_OF_TWO(add_integers, kAddIntegers)
  GRADOPS_OF_TWO(subtract_integers, kSubtractIntegers)
#undef GRADOPS_OF_TWO

  GRADOPS_INLINE friend Number multiply_add(Number a, Number b, Number c) {
    return step<Step::kMultiplyAdd>(a, b, c);
  }
  GRADOPS_INLINE friend Number select(Number mask, Number yes, Number no) {
    return step<Step::kSelect>(mask, yes, no);
  }
  GRADOPS_INLINE Number operator-() const { return *this ^ of_bits(0x80000000); }
  GRADOPS_INLINE Number operator<<(int bits) const { return shifted<Step::kShiftLeft>(bits); }
  GRADOPS_INLINE Number operator>>(int bits) const { return shifted<Step::kShiftRight>(bits); }

 private:
  GRADOPS_INLINE Number(Value own, int) : value(own) {}
};

}  // namespace gradops
