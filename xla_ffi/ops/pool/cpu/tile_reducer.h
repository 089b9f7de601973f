// Runs a pool's kernel on one channels-last tile, having listed the spans that it reads.
#pragma once

#include "cpu/runtime/scratch.h"
#include "ops/pool/cpu/tiling.h"

namespace gradops {

// Whether an average is best summed along the runs of memory that its windows' rows are.
bool has_long_runs(const PoolCall& call, const Machine& machine);

class TileReducer {
 public:
  // Adds the scratch that it needs to `layout`.
  TileReducer(const PoolTiling& tiling, ScratchLayout& layout);

  // Straight from the call's arrays.
  void run(const PoolTask& task, std::byte* scratch) const;
  // `tile` has the arrays, which have these strides, and no axes yet.
  void reduce(const Box& box, PoolTile tile, const Strides& strides, std::byte* scratch) const;

 private:
  PoolKernel choose_kernel() const;
  PoolAxis windows(int axis, const Box& outputs, Span* storage) const;
  PoolAxis windows_within(const Box& outputs, Range inputs, std::byte* scratch) const;
  void point_at_columns(PoolTile& tile, std::byte* scratch) const;
  void spread_averages(const Box& inputs, const PoolTile& tile, const Strides& strides,
                       std::byte* scratch) const;

  const PoolTiling& tiling_;
  const PoolCall& call_;
  const PoolKernels& kernels_;
  const bool has_runs_;
  const PoolKernel kernel_;
  Region span_regions_[kAxes], shares_, row_;
};

}  // namespace gradops
