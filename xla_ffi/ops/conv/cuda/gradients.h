// What the kernels that make several of a layer's gradients have in common.
#pragma once

#include "cuda/launch.h"
#include "cuda/pack.h"
#include "ops/conv/cuda/plan.h"

namespace gradops::cuda {

inline bool is_aligned(const BackwardCall& call) {
  const WeightGradArrays& arrays = call.arrays;
  return are_aligned(
      {arrays.x.data, arrays.dy.data, arrays.dw.data, call.weights.data, call.dx.data, call.dbias});
}

// Where the sums over the batch go.
template <class E, class I>
struct GradientSums {
  SliceOutput<E, I> dw, dbias;
  bool has_dbias;

  GradientSums(const BackwardCall& call, Index slices, const Device& device)
      : dw(call.arrays.dw.data, device, slices, call.geometry.weights()),
        dbias(call.dbias, for_bias(call, slices, device), slices, call.geometry.out_channels()),
        has_dbias(call.dbias != nullptr) {}
};

}  // namespace gradops::cuda
