// Runs a loop's steps on one tile, which stays in registers from each step to the next.
//
// This is compiled without contraction into fused multiply-adds. So a value has the same bits in
// every loop that computes it, and a backward pass finds exactly the kinks and ties of the forward.
#pragma once

#include "cpu/simd/maths.h"
#include "ops/loop/cpu/plan.h"

namespace gradops::GRADOPS_ISA {

using maths::Floats;

// The other half of the registers is for a formula's own needs.
inline constexpr int kTileVectors = kRegisters / 2;
inline constexpr Index kTile = kTileVectors * kLanes<float>;

template <Operation kOperation>
GRADOPS_INLINE Floats operate(Floats x) {
  using enum Operation;
  if constexpr (kOperation == kNegate) return -x;
  if constexpr (kOperation == kAbs) return maths::abs(x);
  if constexpr (kOperation == kSqrt) return maths::sqrt(x);
  if constexpr (kOperation == kExp) return maths::exp(x);
  if constexpr (kOperation == kExpm1) return maths::expm1(x);
  if constexpr (kOperation == kLog) return maths::log(x);
  if constexpr (kOperation == kLog1p) return maths::log1p(x);
  if constexpr (kOperation == kLogistic) return maths::logistic(x);
  if constexpr (kOperation == kTanh) return maths::tanh(x);
  if constexpr (kOperation == kErf) return maths::erf(x);
  if constexpr (kOperation == kErfc) return maths::erfc(x);
  if constexpr (kOperation == kRoundToBFloat16) return (Floats)(bfloat16_bits(x) & 0xffff0000);
  if constexpr (kOperation == kRoundToFloat16) return widen(narrow(x, Float16{}), Float16{});
  if constexpr (kOperation == kNot) return (Floats)~maths::bits(x);
}

template <Operation kOperation>
GRADOPS_INLINE Floats operate(Floats x, Floats y) {
  using enum Operation;
  if constexpr (kOperation == kAdd) return x + y;
  if constexpr (kOperation == kSubtract) return x - y;
  if constexpr (kOperation == kMultiply) return x * y;
  if constexpr (kOperation == kDivide) return x / y;
  if constexpr (kOperation == kMaximum) return maths::maximum(x, y);
  if constexpr (kOperation == kMinimum) return maths::minimum(x, y);
  if constexpr (kOperation == kEqual) return (Floats)(x == y);
  if constexpr (kOperation == kLess) return (Floats)(x < y);
  if constexpr (kOperation == kLessOrEqual) return (Floats)(x <= y);
  if constexpr (kOperation == kAnd) return (Floats)(maths::bits(x) & maths::bits(y));
  if constexpr (kOperation == kOr) return (Floats)(maths::bits(x) | maths::bits(y));
}

template <Operation>
GRADOPS_INLINE Floats operate(Floats mask, Floats no, Floats yes) {
  using maths::bits;
  return (Floats)((bits(mask) & bits(yes)) | (~bits(mask) & bits(no)));
}

using Arguments = const float * [kMostFormulaArguments - 1];

template <int kFormula, int kNode = kFormulas[kFormula].size - 1>
GRADOPS_INLINE Floats evaluate(Floats x, const Arguments& others, Index offset) {
  constexpr Instruction kOwn = kFormulas[kFormula].nodes[kNode];
  constexpr int kFirst = kOwn.arguments[0], kSecond = kOwn.arguments[1], kThird = kOwn.arguments[2];
  constexpr int kArity = arity(kOwn.operation);
  if constexpr (kArity == 0 && kFirst == 0) {
    return x;
  } else if constexpr (kArity == 0) {
    return load(others[kFirst - 1] + offset);
  } else if constexpr (kArity == 1) {
    return operate<kOwn.operation>(evaluate<kFormula, kFirst>(x, others, offset));
  } else if constexpr (kArity == 2) {
    return operate<kOwn.operation>(evaluate<kFormula, kFirst>(x, others, offset),
                                   evaluate<kFormula, kSecond>(x, others, offset));
  } else {
    return operate<kOwn.operation>(evaluate<kFormula, kFirst>(x, others, offset),
                                   evaluate<kFormula, kSecond>(x, others, offset),
                                   evaluate<kFormula, kThird>(x, others, offset));
  }
}

// Whether a step's constants would push the tile out of the registers, in every other step too.
constexpr bool has_many_constants(int code) {
  using enum Operation;
  for (int i = 0; code < kFormulaCount && i < kFormulas[code].size; ++i) {
    const Operation own = kFormulas[code].nodes[i].operation;
    if (kExp <= own && own <= kErfc) return true;
  }
  return false;
}

template <int kFormula>
[[gnu::noinline]] void evaluate_in_memory(Floats* __restrict tile, const Arguments& others) {
#pragma GCC unroll 4
  for (int v = 0; v < kTileVectors; ++v) {
    tile[v] = evaluate<kFormula>(tile[v], others, v * kLanes<float>);
  }
}

template <int kCode>
GRADOPS_INLINE void take_step(Floats (&x)[kTileVectors], const Step& step, float* const* slots) {
  float* const first = slots[step.slots[0]];
  [[maybe_unused]] const Arguments others = {first, slots[step.slots[1]], slots[step.slots[2]],
                                             slots[step.slots[3]], slots[step.slots[4]]};
  if constexpr (has_many_constants(kCode)) {
    Floats tile[kTileVectors];
    GRADOPS_UNROLL
    for (int v = 0; v < kTileVectors; ++v) tile[v] = x[v];
    evaluate_in_memory<kCode>(tile, others);
    GRADOPS_UNROLL
    for (int v = 0; v < kTileVectors; ++v) x[v] = tile[v];
    return;
  }
  GRADOPS_UNROLL
  for (int v = 0; v < kTileVectors; ++v) {
    const Index offset = v * kLanes<float>;
    if constexpr (kCode < kFormulaCount) x[v] = evaluate<kCode>(x[v], others, offset);
    if constexpr (kCode == kLoadStep) x[v] = load(first + offset);
    if constexpr (kCode == kStoreStep) store(first + offset, x[v]);
    if constexpr (kCode == kAccumulateStep) store(first + offset, load(first + offset) + x[v]);
  }
}

// Only a switch keeps the tile in registers, and C++ has no loop that makes its cases.
#define GRADOPS_CASE(code)                                                  \
  case code:                                                                \
    if constexpr (code <= kAccumulateStep) take_step<code>(x, step, slots); \
    break;
#define GRADOPS_4_CASES(n) \
  GRADOPS_CASE(n) GRADOPS_CASE(n + 1) GRADOPS_CASE(n + 2) GRADOPS_CASE(n + 3)
#define GRADOPS_16_CASES(n) \
  GRADOPS_4_CASES(n) GRADOPS_4_CASES(n + 4) GRADOPS_4_CASES(n + 8) GRADOPS_4_CASES(n + 12)

[[gnu::noinline]] inline void interpret(List<Step> steps, float* const* slots) {
  static_assert(kAccumulateStep < 64);
  Floats x[kTileVectors];
  take_step<kLoadStep>(x, steps[0], slots);
  for (const Step& step : steps.slice({1, steps.size})) {
    switch (step.code) {
      GRADOPS_16_CASES(0) GRADOPS_16_CASES(16) GRADOPS_16_CASES(32) GRADOPS_16_CASES(48)
    }
  }
}

}  // namespace gradops::GRADOPS_ISA
