// The formulas that are compiled into the interpreter: each single operation, and common chains.
//
// A chain rounds after every operation, so it gives the bits that its operations would one by one.
// It only saves them their trips through memory.
#pragma once

#include "ops/loop/call.h"

namespace gradops {

inline constexpr int kMostFormulaArguments = 6;

// A tree, in which children precede their parent. A leaf is a kOperand, which numbers an argument.
struct Formula {
  int size = 0;
  Instruction nodes[24] = {};
};

namespace formulas {

consteval Formula argument(std::uint32_t place) { return {1, {{Operation::kOperand, {place}}}}; }

consteval Formula apply(Operation operation, auto... children) {
  Formula whole;
  Instruction root{operation, {}};
  int place = 0;
  for (const Formula& child : {children...}) {
    const int offset = whole.size;
    for (int i = 0; i < child.size; ++i) {
      Instruction& node = whole.nodes[whole.size++] = child.nodes[i];
      for (int j = 0; j < arity(node.operation); ++j) node.arguments[j] += offset;
    }
    root.arguments[place++] = whole.size - 1;
  }
  whole.nodes[whole.size++] = root;
  return whole;
}

using enum Operation;
consteval Formula operator-(Formula p) { return apply(kNegate, p); }
consteval Formula operator+(Formula p, Formula q) { return apply(kAdd, p, q); }
consteval Formula operator-(Formula p, Formula q) { return apply(kSubtract, p, q); }
consteval Formula operator*(Formula p, Formula q) { return apply(kMultiply, p, q); }
consteval Formula operator/(Formula p, Formula q) { return apply(kDivide, p, q); }
consteval Formula operator&(Formula p, Formula q) { return apply(kAnd, p, q); }
consteval Formula less(Formula p, Formula q) { return apply(kLess, p, q); }
consteval Formula select(Formula mask, Formula no, Formula yes) {
  return apply(kSelect, mask, no, yes);
}

// x is the value that the interpreter holds in registers. The others are read from memory.
inline constexpr Formula x = argument(0), a = argument(1), b = argument(2), c = argument(3),
                         d = argument(4), e = argument(5);
inline constexpr Formula normalised = (x - a) * b + c;

// clang-format off
inline constexpr Formula kFormulas[] = {
    -x, apply(kAbs, x), apply(kSqrt, x), apply(kNot, x),
    apply(kExp, x), apply(kExpm1, x), apply(kLog, x), apply(kLog1p, x),
    apply(kLogistic, x), apply(kTanh, x), apply(kErf, x), apply(kErfc, x),
    apply(kRoundToBFloat16, x), apply(kRoundToFloat16, x),
    x + a, x - a, a - x, x * a, x / a, a / x, x * x,
    apply(kMaximum, x, a), apply(kMinimum, x, a),
    apply(kEqual, x, a), less(x, a), less(a, x), apply(kLessOrEqual, x, a), apply(kLessOrEqual, a, x),
    x & a, apply(kOr, x, a),
    select(x, a, b), select(a, x, b), select(a, b, x),

    // Norms, biases and their gradients.
    x * a + b, x * a * b, normalised, x * a + b + c * (d * e),
    // ReLU6 and the hard functions, and the gradients of those and of ReLU.
    apply(kMinimum, apply(kMaximum, x, a), b),
    select(less(a, x), b, c), select(less(a, x) & less(x, b), c, d),
    // SiLU and its gradient, in which x is the logistic.
    x * apply(kLogistic, x), a * x + b * a * (x * (c - x)),
    // The exact GELU, and the bell curve in its gradient.
    a * x * apply(kErfc, -x * b), apply(kExp, -(x * x)),
};
// clang-format on

}  // namespace formulas

using formulas::kFormulas;
inline constexpr int kFormulaCount = sizeof kFormulas / sizeof(Formula);

}  // namespace gradops
