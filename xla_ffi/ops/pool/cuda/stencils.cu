// The pools' windows that are compiled in, and the strip and pack that suit each.
#include "ops/pool/cuda/average_stencil.h"
#include "ops/pool/cuda/max_stencil.h"
#include "ops/pool/cuda/plan.h"

namespace gradops::cuda {
namespace {

template <class E>
using Max = Stencils<Stencil<2, 2, false, ByType<E, Tuning<1, 4, 0, 1>, Tuning<1, 8, 0, 1>>>,
                     Stencil<2, 2, false, ByType<E, Tuning<1, 4, 0, 1>, Tuning<1, 8, 0, 1>>, 2>,
                     Stencil<2, 1, false, ByType<E, Tuning<2, 4, 1, 8>, Tuning<2, 8, 1, 8>>>,
                     Stencil<3, 2, false, ByType<E, Tuning<1, 4, 1, 8>, Tuning<1, 8, 1, 8>>>,
                     Stencil<3, 1, false, ByType<E, Tuning<2, 4, 1, 16>, Tuning<2, 8, 1, 16>>>,
                     Stencil<5, 1, false, ByType<E, Tuning<1, 4, 1, 32>, Tuning<2, 4, 1, 32>>>>;
template <class E>
using Scatter = Stencils<Stencil<2, 2, true, ByType<E, Tuning<1, 4, 0, 1>, Tuning<1, 8, 0, 1>>>,
                         Stencil<2, 1, true, ByType<E, Tuning<2, 4, 1, 8>, Tuning<4, 4, 1, 8>>>,
                         Stencil<3, 2, true, ByType<E, Tuning<1, 4, 1, 8>, Tuning<1, 8, 1, 8>>>,
                         Stencil<3, 1, true, ByType<E, Tuning<2, 4, 1, 16>, Tuning<3, 4, 1, 32>>>,
                         Stencil<5, 1, true, ByType<E, Tuning<1, 4, 0, 32>, Tuning<1, 4, 1, 32>>>>;
template <class E>
using Average = Stencils<Stencil<2, 2, false, ByType<E, Tuning<1, 4, 0, 1>, Tuning<1, 8, 0, 1>>>,
                         Stencil<2, 2, false, ByType<E, Tuning<1, 4, 0, 1>, Tuning<1, 8, 0, 1>>, 2>,
                         Stencil<2, 1, false, ByType<E, Tuning<2, 4, 1, 8>, Tuning<2, 8, 1, 8>>>,
                         Stencil<3, 2, false, ByType<E, Tuning<1, 4, 1, 8>, Tuning<1, 8, 1, 8>>>,
                         Stencil<3, 1, false, ByType<E, Tuning<2, 4, 1, 16>, Tuning<4, 4, 1, 16>>>,
                         Stencil<5, 1, false, ByType<E, Tuning<1, 4, 1, 32>, Tuning<2, 4, 1, 32>>>>;
template <class E>
using AverageGrad =
    Stencils<Stencil<2, 2, true, ByType<E, Tuning<1, 4, 0, 1>, Tuning<1, 8, 0, 1>>>,
             Stencil<2, 1, true, ByType<E, Tuning<2, 4, 1, 8>, Tuning<4, 4, 1, 8>>>,
             Stencil<3, 2, true, ByType<E, Tuning<1, 4, 1, 8>, Tuning<1, 8, 1, 8>>>,
             Stencil<3, 1, true, ByType<E, Tuning<2, 4, 1, 16>, Tuning<4, 4, 1, 16>>>,
             Stencil<5, 1, true, ByType<E, Tuning<1, 4, 1, 32>, Tuning<2, 4, 1, 32>>>>;

template <template <class> class Table, template <class, class> class Operation>
bool serve(const PoolCall& call, Element element, const Device* device) {
  const PoolGeometry& geometry = call.geometry;
  const StencilDemands demands{
      geometry.window, call.problems, geometry.channels, element,
      are_aligned({call.source.data, call.result.data, call.winners.data})};
  return with_stencil<Table>(demands, [&]<class E, class S>() {
    if (!device) return;
    const StencilShape<S> shape(geometry.window, geometry.channels, call.problems);
    launch_stencil(*device, shape, call.problems, Operation<E, S>(call));
  });
}

// Whether a stencil serves the call. With a device, it is also launched.
bool serve(const PoolCall& call, Element element, const Device* device) {
  // `Divisor` rounds as a division does for whole numbers of this size.
  const bool usual_divisor =
      0 <= call.divisor && call.divisor <= 65536 && call.divisor == int(call.divisor);
  if (call.geometry.adaptive || !usual_divisor) return false;
  switch (call.pass) {
    case PoolPass::kMax:
      return serve<Max, MaxStencil>(call, element, device);
    case PoolPass::kScatterWinners:
      return serve<Scatter, ScatterStencil>(call, element, device);
    case PoolPass::kAverage:
      return serve<Average, AverageStencil>(call, element, device);
    case PoolPass::kAverageGrad:
      return serve<AverageGrad, AverageStencil>(call, element, device);
    default:
      return false;
  }
}

}  // namespace

bool has_stencil(const PoolCall& call, Element element) { return serve(call, element, nullptr); }

void launch_stencil(const PoolCall& call, const Device& device) {
  serve(call, device.element, &device);
}

}  // namespace gradops::cuda
