// A product chain's links, planned for a block of some number of rows.
#pragma once

#include <memory>
#include <vector>

#include "cpu/gemm/gemm.h"
#include "ops/loop/cpu/planner.h"
#include "ops/product_chain/call.h"

namespace gradops {

// One block of one matrix of the batch.
struct RowBlock {
  void* const* arrays;  // where its part of each starts
  std::byte* scratch;
  // Among the blocks of its task, which come in order.
  bool is_first, is_last;
};

class PlannedLink {
 public:
  virtual ~PlannedLink() = default;
  virtual void run(const RowBlock& block) const = 0;

  double work = 0;  // in vector multiply-adds
  bool is_interpreted = false;
};

// Adds its scratch to `layout`. That is the same for any number of rows, since a product keeps
// its packed factor or its sums from block to block.
std::unique_ptr<PlannedLink> plan_link(const ProductChainCall& chain, const ProductLink& link,
                                       Index rows, const Machine& machine, ScratchLayout& layout);

}  // namespace gradops
