// The depthwise windows that are compiled in for the forward pass and the input gradient, and the
// strip and pack that suit each.
#include "ops/conv/cuda/depthwise_stencil.h"
#include "ops/conv/cuda/plan.h"

namespace gradops::cuda {
namespace {

template <class E>
using Forward =
    Stencils<Stencil<3, 1, false, ByType<E, Tuning<2, 4, 1, 16>, Tuning<2, 4, 2, 16>>>,
             Stencil<3, 2, false, ByType<E, Tuning<1, 4, 1, 8>, Tuning<1, 4, 2, 8>>>,
             Stencil<5, 1, false, Tuning<2, 2, 1, 32>>, Stencil<5, 2, false, Tuning<1, 2, 1, 32>>,
             Stencil<7, 1, false, Tuning<4, 1, 1, 64>>,
             Stencil<3, 1, false, Tuning<2, 2, 0, 32>, 3>>;
template <class E>
using Backward = Stencils<Stencil<3, 2, true, ByType<E, Tuning<1, 4, 1, 16>, Tuning<2, 4, 1, 16>>>,
                          Stencil<5, 2, true, Tuning<1, 2, 1, 32>>>;

// At stride 1, an input gradient is a forward pass over dy, with the taps reversed.
bool is_mirrored(const ConvCall& call) {
  return call.pass == ConvPass::kInputGrad &&
         std::ranges::all_of(call.geometry.window.axes, [](Axis axis) { return axis.stride == 1; });
}

Window mirror(Window window) {
  for (Axis& axis : window.axes) {
    std::swap(axis.input, axis.output);
    axis.low = axis.extent() - 1 - axis.low, axis.high = axis.extent() - 1 - axis.high;
  }
  return window;
}

// Whether a stencil serves the call. With a device, it is also launched.
bool serve(const ConvCall& call, Element element, const Device* device) {
  const ConvGeometry& geometry = call.geometry;
  const ConvArrays& arrays = call.arrays;
  if (!is_plain_depthwise(geometry)) return false;
  const bool mirrored = is_mirrored(call);
  const Window window = mirrored ? mirror(geometry.window) : geometry.window;
  const StencilDemands demands{
      window, geometry.problems, geometry.groups, element,
      are_aligned({arrays.source.data, arrays.weights.data, arrays.bias.data, arrays.result.data})};
  const auto run = [&]<class E, class S>() {
    if (!device) return;
    launch_stencil(*device, StencilShape<S>(window, geometry.groups, geometry.problems),
                   geometry.problems, DepthwiseStencil<E, S>(arrays, geometry.groups, mirrored));
  };
  if (call.pass == ConvPass::kForward || mirrored) return with_stencil<Forward>(demands, run);
  return with_stencil<Backward>(demands, run);
}

}  // namespace

bool has_stencil(const ConvCall& call, Element element) { return serve(call, element, nullptr); }

void launch_stencil(const ConvCall& call, const Device& device) {
  serve(call, device.element, &device);
}

}  // namespace gradops::cuda
