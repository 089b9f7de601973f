// Cuts a loop's box into tasks, makes its body, and lays out the scratch.
#pragma once

#include <vector>

#include "ops/loop/cpu/plan.h"

namespace gradops {

// The order of a sum depends on the box and on the sum's own axes alone: not on what the loop
// reads, nor on the machine.
class PlannedLoop {
 public:
  explicit PlannedLoop(const LoopCall& loop);
  PlannedLoop(const PlannedLoop&) = delete;

  Index tasks() const { return plan.planes * plan.slices * plan.pieces; }

  // Makes up to so many, where that leaves the order of every sum alone.
  void cut_further(Index wanted_tasks);

  LoopPlan plan = {};
  std::vector<SumPlan> sums;
  ScratchLayout shared, own;

 private:
  bool has(Spread spread, Range arrays) const;
  bool has_views() const;
  bool joins_rows() const;
  void cut_into_tasks();
  void make_body();
  void add_sum(PlannedArray& sum, const LoopArray& array);

  const LoopCall& loop_;
  const Range operands_, results_;
  std::vector<PlannedArray> arrays_;
  std::vector<BodyArray> body_arrays_;
  std::vector<Instruction> instructions_;
  std::vector<std::uint32_t> constants_;
};

}  // namespace gradops
