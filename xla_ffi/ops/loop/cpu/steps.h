// Turns a loop's instructions into steps of the interpreter.
#pragma once

#include <vector>

#include "ops/loop/cpu/plan.h"

namespace gradops {

struct Steps {
  std::vector<Step> steps;
  std::vector<ConstantSlot> constants;
  Index slot_count;
  // For each result, whether it is stored before the last read of an operand in the same buffer.
  bool overwrites_early[kMostLoopResults];
};

// `accumulates` tells the results whose values are added to their slots rather than stored there.
Steps choose_steps(const LoopCall& loop, const bool (&accumulates)[kMostLoopResults]);

// For tests: how many steps of more than one operation have been chosen so far.
Index chains_chosen();

}  // namespace gradops
