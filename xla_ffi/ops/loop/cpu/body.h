// A loop's body: its instructions, applied to a block of rows. It knows no sizes and no constants,
// so one body serves many layers.
//
// Generated code (jax_gradops/_ops/loop/llvm_ir.py) and the interpreter both run it, and give the
// same bits. That includes sums, whose order is laid down here.
#pragma once

#include "ops/loop/call.h"

namespace gradops {

// A row is taken in strips of this many elements, on every instruction set. A ragged last strip is
// moved back to end with the row, and leaves out what it shares with the one before.
inline constexpr Index kStrip = 16;
// With sums, a block is no larger than this. So no float32 gets more than 64 terms.
inline constexpr Index kMostBlockRows = 64, kMostBlockColumns = 64 * kStrip;
// Between the buffers in Block::columns. The extra lines spread them over the cache's sets.
inline constexpr Index kColumnPitch = kMostBlockColumns + 5 * kStrip;

// Where a body finds an array. For a result:
enum class Access : std::int32_t {
  kElements,  // it is stored
  kColumns,   // each row is added to the buffer in turn
  kRows,      // a row's strips are added lane by lane, and then the lanes' halves until one is left
  kScalar,
};

struct BodyArray {
  Access access;
  LoopType type;       // for kElements. All others are float32.
  std::int32_t place;  // in that member of a Block
  std::int32_t value;  // the instruction that a result takes
  // 1 for a result that takes maxima where others add. A bool would leave padding in a body's key.
  std::int32_t is_maximum;
};

// What a body may assume of a constant.
enum ConstantKind { kAnyConstant, kPositiveZero, kNeitherZeroNorNan };

struct Body {
  // The arguments of a kConstant are its place in Block::scalars, and its ConstantKind.
  List<Instruction> instructions;
  List<BodyArray> operands, results;
};

// Generated code reads it as an array of 64-bit words.
struct Block {
  Index rows, length;
  Index first_point, row_points;  // the first point's number in the box, and that from row to row
  float *columns, *row_values, *scalars;
  void* elements[kMostLoopOperands + kMostLoopResults];
  Index pitches[kMostLoopOperands + kMostLoopResults];  // of those, from row to row
};

// It needs at least one row, of at least a strip.
using BodyFunction = void (*)(const Block*);

}  // namespace gradops
