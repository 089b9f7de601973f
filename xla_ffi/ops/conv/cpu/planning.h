// What convolution's planners share. A planner cuts a pass into tasks and lays out their scratch.
// Its plan may depend on the number of threads only where that leaves the order of every sum alone.
#pragma once

#include <functional>
#include <memory>

#include "cpu/runtime/estimate.h"
#include "cpu/runtime/machine.h"
#include "ops/conv/cpu/task.h"
#include "ops/conv/cpu/tiler.h"
#include "ops/conv/cpu/tuning.h"

namespace gradops {

// What a planner plans for.
struct Layer {
  const ConvGeometry& geometry;
  ConvPass pass;
  const Machine& machine;
};

// A kernel bound to its plan. `run` keeps the plan's tables alive.
template <class Arrays>
struct Tasks {
  using Run = std::function<void(const Arrays&, Index task, std::byte* scratch)>;
  // Tasks that come first, and fill the arrays' `shared` for the others. Only for one problem.
  struct Sharing {
    Index tasks = 0, bytes = 0;
    Run run = {};
  };

  Index per_problem, worker_bytes;
  Run run;
  Work work;  // of one problem: see work.h
  Sharing sharing = {};
};

// An Owner holds a `plan`, and the vectors that its lists point into.
template <class Plan, class Arrays, class Owner>
auto bind_plan(TaskKernel<Plan, Arrays> kernel, std::shared_ptr<Owner> owner) {
  return [kernel, owner](const Arrays& arrays, Index task, std::byte* scratch) {
    kernel(owner->plan, arrays, task, scratch);
  };
}

// Rearranges one problem's weights into `elements` of type `element`. With no tasks, kernels get
// them as they are.
struct Packing {
  Index tasks = 0, elements = 0;
  Element element = {};
  std::function<void(const void* weights, void* packed, Index task)> run;
};

struct ConvTasks : Tasks<PassArrays> {
  Packing packing;
};

struct GradTasks : Tasks<WeightGradArrays> {
  Index slices;
};

// What the dense kernels multiply with: the fastest, if the layer's terms can go in its pairs.
const Gemm& dense_gemm(const Layer& layer);

// The weight gradient's source is x, and its result dy.
Image source_image(const ConvGeometry& geometry, ConvPass pass);
Image result_image(const ConvGeometry& geometry, ConvPass pass);

// About half of `block`, a multiple of `unit` while it can be, that cuts `total` evenly.
Index halved(Index block, Index total, Index unit = 1);

// Packs the given taps, each a band of the pass's source channels, with the pass's result channels
// as columns.
PackPlan plan_pack(const ConvGeometry& geometry, ConvPass pass, const Panels& panels,
                   List<Index> taps);

Packing packing_of(const PackPlan& plan, const Gemm& gemm);

// Depends on the shape alone, as it fixes the order of the sums.
Slices choose_slices(const ConvGeometry& geometry, Index tiles, const Machine& machine,
                     Index bytes = kPartialSumBytes);

TileRegions add_tile_regions(ScratchLayout& layout, const Tiling& tiling, Index staged_bytes,
                             Index phases = 1);

// Rows that are this far apart fall into only one in so many of a cache's sets, where they evict
// one another: the largest power of two in the distance, counted in cache lines.
Index crowding(Index pitch_bytes);
// The crowding at which all rows share one set of L1, whose ways are a page long.
inline constexpr Index kL1Sets = 4 * kKiB / kCacheLine;

// A distance of at least `channels` sums at which rows do not crowd into a few cache sets.
Index spread_pitch(Index channels, const Machine& machine);

}  // namespace gradops
