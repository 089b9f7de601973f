// The depthwise windows that are compiled in for the weight gradient, the strip and pack that suit
// each, and how a layer is cut into blocks.
#include "ops/conv/cuda/depthwise_grad_stencil.h"
#include "ops/conv/cuda/shape.h"

namespace gradops::cuda {
namespace {

template <class E>
using Table =
    Stencils<Stencil<3, 1, false, Tuning<2, 4, 1, 32>>, Stencil<3, 2, false, Tuning<1, 4, 1, 32>>,
             Stencil<5, 1, false, Tuning<2, 2, 1, 32>>, Stencil<5, 2, false, Tuning<1, 2, 1, 32>>,
             Stencil<7, 1, false, Tuning<3, 1, 1, 64>>>;

template <class Visit>
bool with_grad_stencil(const WeightGradCall& call, Element element, Visit visit) {
  const ConvGeometry& geometry = call.geometry;
  const WeightGradArrays& arrays = call.arrays;
  // Each tap along the depth has blocks of its own, so to a stencil there is one.
  Window window = geometry.window;
  Axis& depth = window.axes[1];
  if (!is_plain_depthwise(geometry) || depth.extent() != depth.window || depth.high < 0 ||
      window_reach(window) >= largest_narrow_index())
    return false;
  depth = {depth.input, depth.output, 1, 0};
  return with_stencil<Table>({window, geometry.problems, geometry.groups, element,
                              are_aligned({arrays.x.data, arrays.dy.data, arrays.dw.data})},
                             visit);
}

template <class S>
Teams grad_teams(const ConvGeometry& geometry) {
  return {geometry.groups / S::kPack, S::kPack == 4 ? kMostLanes / 2 : kMostLanes};
}

}  // namespace

bool has_stencil(const WeightGradCall& call, Element element) {
  return with_grad_stencil(call, element, OnlyLook{});
}

Index stencil_slices(const WeightGradCall& call, Element element) {
  Index slices = 1;
  with_grad_stencil(call, element, [&]<class E, class S>() {
    const ConvGeometry& geometry = call.geometry;
    slices = grad_teams<S>(geometry).count_slices(
        shape_of<S>(geometry).walks(), geometry.problems * geometry.window.axes[1].window);
  });
  return slices;
}

void launch_stencil(const WeightGradCall& call, Index slices, const Device& device) {
  with_grad_stencil(call, device.element, [&]<class E, class S>() {
    launch_grad_stencil<E>(call, shape_of<S>(call.geometry), grad_teams<S>(call.geometry), slices,
                           device);
  });
}

}  // namespace gradops::cuda
