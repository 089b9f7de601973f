// The depthwise windows that are compiled in for all gradients at once, and the strip and pack that
// suit each.
#include "ops/conv/cuda/depthwise_backward_stencil.h"
#include "ops/conv/cuda/shape.h"

namespace gradops::cuda {
namespace {

template <class E>
using Together =
    Stencils<Stencil<3, 1, true, ByType<E, Tuning<3, 2, 1, 32>, Tuning<3, 2, 2, 32>>>,
             Stencil<3, 2, true, ByType<E, Tuning<1, 2, 2, 32>, Tuning<2, 2, 1, 32>>>,
             Stencil<5, 1, true, Tuning<3, 1, 1, 32>>, Stencil<5, 2, true, Tuning<2, 1, 1, 32>>,
             Stencil<7, 1, true, Tuning<2, 1, 0, 64>>>;

template <class Visit>
bool with_backward_stencil(const BackwardCall& call, Element element, Visit visit) {
  const ConvGeometry& geometry = call.geometry;
  return is_plain_depthwise(geometry) &&
         with_stencil<Together>(
             {geometry.window, geometry.problems, geometry.groups, element, is_aligned(call)},
             visit);
}

template <class S>
Teams backward_teams(const ConvGeometry& geometry) {
  return {geometry.groups / S::kPack, kMostLanes};
}

}  // namespace

bool has_stencil(const BackwardCall& call, Element element) {
  return with_backward_stencil(call, element, OnlyLook{});
}

Index stencil_slices(const BackwardCall& call, Element element) {
  const ConvGeometry& geometry = call.geometry;
  Index slices = 1;
  with_backward_stencil(call, element, [&]<class E, class S>() {
    slices =
        backward_teams<S>(geometry).count_slices(shape_of<S>(geometry).walks(), geometry.problems);
  });
  return slices;
}

void launch_stencil(const BackwardCall& call, Index slices, const Device& device) {
  const ConvGeometry& geometry = call.geometry;
  with_backward_stencil(call, device.element, [&]<class E, class S>() {
    const Teams teams = backward_teams<S>(geometry);
    launch(device,
           DepthwiseBackwardStencil<E, S>(call, shape_of<S>(geometry), teams, slices, device),
           geometry.problems * slices * teams.lane_sets());
  });
}

}  // namespace gradops::cuda
