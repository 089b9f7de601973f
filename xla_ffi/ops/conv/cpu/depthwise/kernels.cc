// The depthwise kernels.
#include "cpu/simd/define_kernels.h"
#include "ops/conv/cpu/depthwise/forward.h"
#include "ops/conv/cpu/depthwise/streamed.h"
#include "ops/conv/cpu/depthwise/weight_grad.h"

namespace gradops::GRADOPS_ISA {

template <class T>
void order_by_rotation(const PackPlan& plan, void* packed, Index task) {
  const Index panel = take_coordinate(task, plan.panels.count);
  const Range taps = piece(task, plan.band_block, plan.bands.size);
  T* const weights = static_cast<T*>(packed) + plan.panels.offset(0, panel);
  reorder_for_rotations(weights + taps.begin * plan.rows * kLanes<T>, taps.size(), plan.rows,
                        false);
}

template <class E>
constexpr DepthwiseKernels kDepthwiseKernels = {staged<E>, streamed<E>, staged_grad<E>,
                                                streamed_grad<E>, order_by_rotation<Sum<E>>};

}  // namespace gradops::GRADOPS_ISA

GRADOPS_DEFINE_KERNELS(DepthwiseKernels, kDepthwiseKernels)
