// What a fused loop's planner hands to its kernel, which cuts each task into blocks for the body.
#pragma once

#include "cpu/runtime/scratch.h"
#include "ops/loop/cpu/body.h"

namespace gradops {

inline constexpr Index kInterpretedTile = 20 * kStrip;

// How an array's elements lie along a plane.
enum class Spread {
  kEverywhere,  // one for each point
  kByColumn,
  kByRow,
  kByPlane,  // an operand alone; such a sum is made by column
};

struct PlannedArray {
  Index buffer;
  LoopType type;
  Spread spread;
  Index first, plane_step, pitch;
  List<Piece> pieces;  // of a view
  BodyArray in_body;
  // In a worker's scratch, a block's elements of a view. Also, where rows are joined, an array by
  // row as floats for every point.
  Region staged = {};
  Region partial = {};  // doubles, in the shared scratch: see SumPlan
};

inline constexpr Index kSumChunk = 256;  // the elements that are finished at a time

// Adds up a sum's partial sums. Element j of plane p is the sum over i < terms of
// partial[p * plane_step + j * step + i * term_step]. Without planes, it is summed over p too.
struct SumPlan {
  PlannedArray sum;
  Index planes, summed_planes, plane_step, size, step, terms, term_step;
  GRADOPS_INLINE Index chunks() const { return planes * ceil_div(size, kSumChunk); }
};

// Tasks: plane x slice of rows x piece of columns.
struct LoopPlan {
  Index planes, rows, columns;
  Index slice_rows, slices, piece_columns, pieces;
  // The body takes this many short rows as one, and at most `block_rows` of those at a time.
  Index joined_rows, block_rows;
  List<PlannedArray> operands, results;
  List<std::uint32_t> constants;  // the first of the scalars
  Body body;
  BodyFunction function;  // null if it must be interpreted
  Region column_buffers, row_buffers, scalars, tiles;
};

struct LoopKernels {
  void (*run)(const LoopPlan&, void* const* buffers, Range tasks, std::byte* shared,
              std::byte* scratch);
  void (*finish_sum)(const SumPlan&, void* const* buffers, Index chunk, std::byte* shared);
};

}  // namespace gradops
