// A checked call of a fused loop: a short program, run for each point of a box of three axes.
//
// The numbers in this file are a stored format. Add to them, but change none.
#pragma once

#include "common/arrays.h"
#include "common/element.h"

namespace gradops {

inline constexpr Index kMostLoopOperands = 48, kMostLoopResults = 16, kMostLoopInstructions = 512;
inline constexpr Index kMostLoopPieces = 96, kMostPieceAxes = 7;

// Every value is 32 bits: a float32, an integer, or a mask, which is all ones or all zeros.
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
  kThreefry,     // of a key's two halves and a counter: JAX's 32 random bits
  kUniform,      // of such bits: a float from 0 up to 1
  kAddIntegers,  // of two
  kPlace,        // of none: the low bits of the point's number in the box
};
inline constexpr Operation kLastOperation = Operation::kPlace;

// How many earlier values an operation takes.
GRADOPS_INLINE constexpr int arity(Operation operation) {
  using enum Operation;
  if (operation <= kConstant || operation == kPlace) return 0;
  if (operation <= kNot || operation == kUniform) return 1;
  return operation <= kOr || operation == kAddIntegers ? 2 : 3;
}

// Its value is known by its place in the program. In the attribute it is these four integers.
struct Instruction {
  Operation operation;
  std::uint32_t arguments[3];
};

// The box is (planes, rows, columns). An array holds, in that order, the axes whose bits it has.
// An operand is broadcast along the others, and a result is the sum or the maximum along them.
enum LoopAxis { kColumnsBit = 1, kRowsBit = 2, kPlanesBit = 4, kAllAxesBits = 7 };

// int32 is carried as the bits of a float32, and bool is widened to a mask.
enum class LoopType { kBits32, kBFloat16, kFloat16, kBool };

// An operand with all axes may be a view: a slice, a concatenation, a repeat or a transpose of
// other arrays. Its elements are cut into lines, and each line is a run from each of its pieces in
// turn. In the attribute, a piece is `first`, `width`, the count of its axes, and each one's two
// numbers.
struct Piece {
  Index buffer;
  Index first, width;  // of its run in the first line
  Index axes;          // which count the lines, outermost first
  Index sizes[kMostPieceAxes], steps[kMostPieceAxes];
};

struct LoopArray {
  Index buffer;  // its place among the call's operands and then results
  LoopType type;
  bool has_planes, has_rows, has_columns;  // all true for an axis of size one
  Index pitch;                             // from row to row, if it has all axes
  Range pieces = {};                       // of a view
  Index value = 0;                         // the instruction that a result takes
  bool is_maximum = false;
  Index first = 0, plane_step = 0;  // of a result that is a part of its buffer
  GRADOPS_INLINE bool has_all_axes() const { return has_planes && has_rows && has_columns; }
};

// A result that has all axes may be the very buffer of such an operand, unless that is a view.
//
// It may also be a part of its buffer, as of a concatenation. The attribute `parts` then has four
// numbers for each result: its buffer, its first element, and its steps from row to row and from
// plane to plane. Steps of 0 mean the whole buffer. Other loops write the other parts: the last
// `carried` operands are such buffers, which XLA hands on as results and which nothing here reads.
struct LoopCall {
  Index planes, rows, columns;
  Index operand_count, result_count, instruction_count;
  LoopArray operands[kMostLoopOperands], results[kMostLoopResults];
  Instruction instructions[kMostLoopInstructions];
  Piece pieces[kMostLoopPieces];
  void* buffers[kMostLoopOperands + kMostLoopPieces + kMostLoopResults];
};

}  // namespace gradops
