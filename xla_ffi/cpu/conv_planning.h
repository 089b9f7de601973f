// The convolution planners, and what they share.
#pragma once

#include <functional>
#include <memory>

#include "cpu/machine.h"
#include "cpu/tiler.h"

namespace gradops {

// A kernel bound to its plan. `run` keeps the plan's tables alive.
template <class Arrays>
struct Tasks {
  Index per_problem, worker_bytes;
  std::function<void(const Arrays&, Index task, std::byte* scratch)> run;
};

template <class Plan, class Arrays, class Owner>
auto bind_plan(TaskKernel<Plan, Arrays> kernel, std::shared_ptr<Owner> owner) {
  return [kernel, owner](const Arrays& arrays, Index task, std::byte* scratch) {
    kernel(owner->plan, arrays, task, scratch);
  };
}

struct ConvTasks : Tasks<ConvArrays> {
  PackPlan pack;
};

struct GradTasks : Tasks<WeightGradArrays> {
  Index slices;
};

// A plan may depend on the number of threads only where that leaves the order of every sum alone.
ConvTasks plan_dense(const ConvGeometry& geometry, ConvPass pass, const Machine& machine);
GradTasks plan_dense_grad(const ConvGeometry& geometry, const Machine& machine);
ConvTasks plan_lanes(const ConvGeometry& geometry, ConvPass pass, const Machine& machine);
GradTasks plan_lanes_grad(const ConvGeometry& geometry, const Machine& machine);
ConvTasks plan_scatter(const ConvGeometry& geometry, const Machine& machine);
bool scatter_beats_dense(const ConvGeometry& geometry, const Machine& machine);

Panels make_panels(Index sets, Index depth, Index columns, Index most_vectors,
                   const Machine& machine);

// Packs the given taps, with the pass's result channels as columns.
PackPlan plan_pack(const ConvGeometry& geometry, ConvPass pass, const Panels& panels,
                   List<Index> taps);

// Depends on the shape alone, as it fixes the order of the sums.
Slices choose_slices(const ConvGeometry& geometry, Index tiles, const Machine& machine);

TileRegions add_tile_regions(ScratchLayout& layout, const Tiling& tiling, Index staged_bytes);

// A distance of at least `channels` sums at which rows do not crowd into a few cache sets.
Index spread_pitch(Index channels, const Machine& machine);

}  // namespace gradops
