// What a fused loop's planner hands to its kernel.
//
// The kernel walks a plane in memory order, a tile of consecutive elements at a time. Every array,
// constant and intermediate value has a slot, which points to its floats for the present tile.
#pragma once

#include "cpu/runtime/scratch.h"
#include "ops/loop/cpu/formulas.h"

namespace gradops {

// The operands' slots come first, then the results'.
inline constexpr Index kMostSlots = kMostLoopOperands + kMostLoopResults + kMostLoopInstructions;

// The interpreter holds one tile of values, x, in registers. A step replaces x by one of kFormulas,
// or does one of these with its first slot.
enum StepCode { kLoadStep = kFormulaCount, kStoreStep, kAccumulateStep };

struct Step {
  std::uint16_t code, slots[kMostFormulaArguments - 1];
};

struct ConstantSlot {
  Index slot;
  std::uint32_t bits;
};

// How an array's elements lie along a plane.
enum class Spread {
  kEverywhere,  // one for each point
  kByColumn,    // the slot moves through copies of the array's one row
  kByRow,
  kByPlane,  // an operand alone; such a sum is made by column
};

struct SlotArray {
  void* data;
  LoopType type;
  Spread spread;
  Index slot, plane_step;
  bool is_direct;     // the slot points into the array itself, unless the tile is ragged
  Region row_copies;  // floats, in a worker's scratch
  Region partial;     // doubles, in the shared scratch: see SumPlan
};

// Adds up a sum's partial sums. Element j of plane p is the sum over i < terms of
// partial[p * plane_step + j * step + i * term_step]. Without planes, it is summed over p too.
struct SumPlan {
  SlotArray sum;
  Index planes, summed_planes, plane_step, size, step, terms, term_step;
};
inline constexpr Index kSumChunk = 256;  // the elements that are finished at a time

// Tasks: plane x slice of rows x block of columns.
struct LoopPlan {
  Index planes, rows, columns;
  Index slice_rows, slices, block_columns, blocks;
  Index period;  // after which a row's copies start again
  List<Step> steps;
  List<ConstantSlot> constants;
  List<SlotArray> operands, results;
  Index slot_count;
  Region tiles;
};

struct LoopKernels {
  Index tile;  // elements; each slot has room for a vector more
  void (*run)(const LoopPlan&, Range tasks, std::byte* shared, std::byte* scratch);
  void (*finish_sum)(const SumPlan&, Index chunk, std::byte* shared);
};

}  // namespace gradops
