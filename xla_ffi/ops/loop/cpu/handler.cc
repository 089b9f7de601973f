// Fused loops on the CPU: cuts the box into tasks, lays out their scratch, and runs them.
#include <algorithm>
#include <numeric>

#include "common/lists.h"
#include "cpu/runtime/backend.h"
#include "cpu/runtime/slices.h"
#include "ops/loop/cpu/steps.h"
#include "ops/loop/targets.h"

namespace gradops {
namespace {

// These fix the order of the sums, so they must not depend on the machine.
constexpr Index kTaskElements = 1 << 14, kMostTasks = 256;
// What keeps the buffers that hold copies of a row in cache, and their partial sums few.
constexpr Index kMostBroadcastColumns = 2048, kLeastBroadcastRows = 64;

Spread spread_of(const LoopArray& array, const LoopCall& loop, bool is_result) {
  if (array.has_rows && array.has_columns && (array.has_planes || !is_result)) {
    return Spread::kEverywhere;
  }
  if (array.has_columns && loop.columns > 1) return Spread::kByColumn;
  if (array.has_rows) return Spread::kByRow;
  return is_result ? Spread::kByColumn : Spread::kByPlane;
}

class Planner {
 public:
  Planner(const LoopCall& loop, const Machine& machine)
      : loop_(loop), kernels_(machine.kernels<LoopKernels>()), lanes_(machine.lanes()) {
    bool accumulates[kMostLoopResults] = {};
    arrays_.reserve(loop.operand_count + loop.result_count);
    for (Index i = 0; i < loop.operand_count; ++i) add_array(loop.operands[i], false);
    for (Index i = 0; i < loop.result_count; ++i) {
      accumulates[i] = add_array(loop.results[i], true).spread == Spread::kByColumn;
    }
    steps_ = choose_steps(loop, accumulates);
    cut_into_tasks();
    plan_.steps = list_of(steps_.steps), plan_.constants = list_of(steps_.constants);
    plan_.operands = list_of(arrays_).slice({0, loop.operand_count});
    plan_.results = list_of(arrays_).slice({loop.operand_count, std::ssize(arrays_)});
    plan_.slot_count = steps_.slot_count;
    plan_.tiles = own_.add(steps_.slot_count * (kernels_.tile + lanes_) * sizeof(float));
    for (SlotArray& array : arrays_) {
      if (array.spread != Spread::kByColumn) continue;
      array.row_copies = own_.add((plan_.period + kernels_.tile + lanes_) * sizeof(float));
    }
    for (Index i = 0; i < loop.result_count; ++i) {
      SlotArray& result = arrays_[loop.operand_count + i];
      if (steps_.overwrites_early[i]) result.is_direct = false;
      if (result.spread != Spread::kEverywhere) add_sum(result, loop.results[i]);
    }
    const double vectors = 1.0 * loop.planes * loop.rows * loop.columns / lanes_;
    const Index streams = std::ranges::count(arrays_, Spread::kEverywhere, &SlotArray::spread);
    workers_ = min(machine.for_work(vectors * (streams * kMoveWork + 2 * plan_.steps.size)).threads,
                   tasks());
  }

  Plan summary() const { return {"loop", {}, tasks(), shared_.bytes + workers_ * own_.bytes}; }

  void run(const Machine& machine, const ThreadPool& pool) const {
    const Scratch scratch(shared_.bytes, own_.bytes, workers_);
    // A thread takes neighbouring tasks together, since they follow each other in memory.
    const Slices groups{min(tasks(), workers_ == 1 ? 1 : machine.wanted_tasks()), tasks()};
    parallel_for(pool, workers_, groups.count, [&](Index group, Index worker) {
      // Sums come between a layer and the loop that uses them. Going backwards, they start on what
      // the layer left in cache, and leave there what that loop starts on.
      if (!sums_.empty()) group = groups.count - 1 - group;
      kernels_.run(plan_, groups.tiles_of(group), scratch.shared(), scratch.of_worker(worker));
    });
    for (const SumPlan& sum : sums_) {
      const Index workers = machine.for_moving(2.0 * loop_.planes * sum.plane_step).threads;
      parallel_for(pool, workers, sum.planes * ceil_div(sum.size, kSumChunk),
                   [&](Index chunk, Index) { kernels_.finish_sum(sum, chunk, scratch.shared()); });
    }
  }

 private:
  Index tasks() const { return plan_.planes * plan_.slices * plan_.blocks; }

  const SlotArray& add_array(const LoopArray& array, bool is_result) {
    const Index size = (array.has_rows ? loop_.rows : 1) * (array.has_columns ? loop_.columns : 1);
    return arrays_.emplace_back(SlotArray{.data = array.data,
                                          .type = array.type,
                                          .spread = spread_of(array, loop_, is_result),
                                          .slot = std::ssize(arrays_),
                                          .plane_step = array.has_planes ? size : 0,
                                          .is_direct = array.type == LoopType::kBits32,
                                          .row_copies = {},
                                          .partial = {}});
  }

  void cut_into_tasks() {
    const Index planes = plan_.planes = loop_.planes, rows = plan_.rows = loop_.rows;
    const Index columns = plan_.columns = loop_.columns;
    const bool by_column = std::ranges::count(arrays_, Spread::kByColumn, &SlotArray::spread) > 0;
    const Index elements = max(kTaskElements, planes * rows * columns / kMostTasks);
    const Index widest = by_column ? kMostBroadcastColumns : elements;
    plan_.block_columns =
        columns <= widest ? columns : round_up(even_piece(columns, widest), kernels_.tile);
    plan_.blocks = ceil_div(columns, plan_.block_columns);
    plan_.slice_rows =
        even_piece(rows, max(elements / plan_.block_columns, by_column ? kLeastBroadcastRows : 1));
    // Slices of whole vectors keep the loads aligned.
    if (plan_.blocks == 1) {
      plan_.slice_rows = round_up(plan_.slice_rows, lanes_ / std::gcd(columns, lanes_));
    }
    plan_.slices = ceil_div(rows, plan_.slice_rows);
    const Index aligned = std::lcm(plan_.block_columns, lanes_);
    plan_.period = aligned <= kMostBroadcastColumns / 2 ? aligned : plan_.block_columns;
  }

  void add_sum(SlotArray& sum, const LoopArray& array) {
    const bool by_row = sum.spread == Spread::kByRow;
    const Index step = by_row ? plan_.rows * plan_.blocks : plan_.slices * plan_.columns;
    sum.partial = shared_.add(plan_.planes * step * sizeof(double));
    const Index planes = array.has_planes ? plan_.planes : 1;
    const Index size = by_row ? plan_.rows : array.has_columns ? plan_.columns : 1;
    sums_.push_back({.sum = sum,
                     .planes = planes,
                     .summed_planes = plan_.planes / planes,
                     .plane_step = step,
                     .size = size,
                     .step = by_row ? plan_.blocks : 1,
                     .terms = step / size,
                     .term_step = by_row ? 1 : size});
  }

  const LoopCall& loop_;
  const LoopKernels& kernels_;
  const Index lanes_;
  std::vector<SlotArray> arrays_;
  std::vector<SumPlan> sums_;
  Steps steps_;
  LoopPlan plan_;
  ScratchLayout shared_, own_;
  Index workers_;
};

Plan plan(const LoopCall& loop, const Machine& machine) { return Planner(loop, machine).summary(); }

KernelName run(const LoopCall& loop, const Machine& machine, const ThreadPool& pool) {
  const Planner planner(loop, machine);
  planner.run(machine, pool);
  return planner.summary().kernel;
}

[[maybe_unused]] const bool kRegistered = serve_on_cpu(kFusedLoop, plan, run);

}  // namespace
}  // namespace gradops
