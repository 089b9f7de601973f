// A checked call of a fused loop: a short program, run for each point of a box of three axes.
//
// The numbers in this file are a stored format. Add to them, but change none.
#pragma once

#include "common/arrays.h"
#include "common/element.h"

namespace gradops {

inline constexpr Index kMostLoopOperands = 48, kMostLoopResults = 16, kMostLoopInstructions = 512;

// Every value is 32 bits: a float32, or a mask, which is all ones for true and all zeros for false.
enum class Operation {
  kOperand,   // its argument is the operand's place
  kConstant,  // its argument is the bits
  // Of one earlier value.
  kNegate,
  kAbs,
  kSqrt,
  kExp,
  kExpm1,
  kLog,
  kLog1p,
  kLogistic,
  kTanh,
  kErf,
  kErfc,
  kRoundToBFloat16,
  kRoundToFloat16,
  kNot,
  // Of two.
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kMaximum,
  kMinimum,
  kEqual,
  kLess,
  kLessOrEqual,
  kAnd,
  kOr,
  // Of a mask, the value where it is false, and the value where it is true.
  kSelect,
};
inline constexpr Operation kLastOperation = Operation::kSelect;

// How many earlier values an operation takes.
GRADOPS_INLINE constexpr int arity(Operation operation) {
  using enum Operation;
  return operation <= kConstant ? 0 : operation <= kNot ? 1 : operation <= kOr ? 2 : 3;
}

// Its value is known by its place in the program. In the attribute it is these four integers.
struct Instruction {
  Operation operation;
  std::uint32_t arguments[3];
};

// The box is (planes, rows, columns). An array holds, in that order, the axes whose bits it has.
// An operand is broadcast along the others, and a result is the sum along them.
enum LoopAxis { kColumnsBit = 1, kRowsBit = 2, kPlanesBit = 4, kAllAxesBits = 7 };

// int32 is carried as the bits of a float32, and bool is widened to a mask.
enum class LoopType { kBits32, kBFloat16, kFloat16, kBool };

struct LoopArray {
  void* data;
  LoopType type;
  bool has_planes, has_rows, has_columns;  // all true for an axis of size one
  Index value;                             // the instruction that a result takes
  GRADOPS_INLINE bool has_all_axes() const { return has_planes && has_rows && has_columns; }
};

// A result that has all axes may be the very buffer of such an operand.
struct LoopCall {
  Index planes, rows, columns;
  Index operand_count, result_count, instruction_count;
  LoopArray operands[kMostLoopOperands], results[kMostLoopResults];
  Instruction instructions[kMostLoopInstructions];
};

}  // namespace gradops
