// Product chains on the CPU. A task is a slice of the blocks of one matrix of the batch.
#include <algorithm>

#include "cpu/runtime/backend.h"
#include "cpu/runtime/slices.h"
#include "ops/product_chain/cpu/links.h"
#include "ops/product_chain/targets.h"

namespace gradops {
namespace {

struct BlockPlan {
  BlockPlan(const ProductChainCall& chain, Index rows, const Machine& machine) {
    for (const Matrices& array : chain.arrays) {
      inner.push_back(
          layout.add(array.is_inner * chain.block_rows * array.row_step * sizeof(float)));
    }
    for (const ProductLink& link : chain.links) {
      links.push_back(plan_link(chain, link, rows, machine, layout));
    }
  }

  ScratchLayout layout;
  std::vector<Region> inner;
  std::vector<std::unique_ptr<PlannedLink>> links;
};

class PlannedChain {
 public:
  PlannedChain(const ProductChainCall& chain, const Machine& machine)
      : whole(chain, chain.block_rows, machine),
        chain_(chain),
        last_(chain, (chain.rows - 1) % chain.block_rows + 1, machine) {
    const Index matrices = product(chain.batch), blocks = ceil_div(chain.rows, chain.block_rows);
    double work = 0;
    for (const auto& link : whole.links) work += link->work * matrices * blocks;
    const Index threads = machine.for_work(work).threads;
    // One task adds up all the blocks of a sum, so that their order is fixed.
    const bool has_sums =
        std::ranges::count(chain.links, ProductLink::Kind::kSumOfProducts, &ProductLink::kind) > 0;
    slices_ = {has_sums ? 1 : clamp(ceil_div(4 * (threads - 1), matrices), 1, blocks), blocks};
    tasks = matrices * slices_.count, workers = min(threads, tasks);
  }

  void run(Index task, std::byte* scratch) const {
    const Range blocks = slices_.tiles_of(take_coordinate(task, slices_.count));
    Index at[kMostBatchAxes] = {};
    for (Index i = chain_.batch.size - 1; i >= 0; --i)
      at[i] = take_coordinate(task, chain_.batch[i]);
    void* arrays[kMostProductArrays];
    for (Index block = blocks.begin; block < blocks.end; ++block) {
      for (Index i = 0; const Matrices& own : chain_.arrays) {
        Index first = own.first + own.is_cut() * block * chain_.block_rows * own.row_step;
        for (Index axis = 0; axis < chain_.batch.size; ++axis)
          first += at[axis] * own.batch_steps[axis];
        arrays[i] = own.is_inner ? whole.inner[i].in<float>(scratch)
                                 : advance(own.data, first * dtype_bytes(own.dtype));
        ++i;
      }
      for (const auto& link : (block + 1 < slices_.tiles ? whole : last_).links) {
        link->run({arrays, scratch, block == blocks.begin, block + 1 == blocks.end});
      }
    }
  }

  const BlockPlan whole;
  Index tasks, workers;

 private:
  const ProductChainCall& chain_;
  const BlockPlan last_;
  Slices slices_;
};

Plan plan(const ProductChainCall& call, const Machine& machine) {
  const PlannedChain chain(call, machine);
  return {"product_chain", {}, chain.tasks, chain.workers * chain.whole.layout.bytes};
}

KernelName run(const ProductChainCall& call, const Machine& machine, const ThreadPool& pool) {
  const PlannedChain chain(call, machine);
  const Scratch scratch(0, chain.whole.layout.bytes, chain.workers);
  parallel_for(pool, chain.workers, chain.tasks,
               [&](Index task, Index worker) { chain.run(task, scratch.of_worker(worker)); });
  const bool is_interpreted =
      std::ranges::any_of(chain.whole.links, [](const auto& link) { return link->is_interpreted; });
  return is_interpreted ? "interpreted_product_chain" : "product_chain";
}

[[maybe_unused]] const bool kRegistered = serve_on_cpu(kProductChain, plan, run);

}  // namespace
}  // namespace gradops
