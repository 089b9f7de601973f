// Checks calls of a resize.
#include <bit>

#include "ops/resize/targets.h"

namespace gradops {
namespace {

constexpr Index kZero = 0, kOne = 1, kUnitWeight = std::bit_cast<Index>(1.0);

Shape take(const char* name, Shape& list, Index count) {
  require(count <= list.size, name, " has too few entries for y");
  const Shape taken = list.slice({0, count});
  list = list.slice({count, list.size});
  return taken;
}

ResizeCall resize(const Call& call) {
  call.check_counts({1, 1});
  const Buffer &x = call.operands[0], &y = call.results[0];
  const Index rank = check_batches(x.shape, y.shape, "y");
  require(x.channels() == y.channels(), "x has shape ", x.shape, " and y has shape ", y.shape,
          "; their channels differ");
  call.check_operand("x", x);
  ResizeCall checked{y.problems(), y.shape[1], y.channels(), {}, x.operand(), y.result()};
  for (ResizeAxis& axis : checked.axes) axis = {1, {&kZero, 1}, {&kOne, 1}, {&kUnitWeight, 1}};
  Shape starts = call.integers("starts"), counts = call.integers("counts"),
        weights = call.integers("weights");
  for (Index i = 0; i < rank; ++i) {
    const Index inputs = x.shape[2 + i], outputs = y.shape[2 + i];
    ResizeAxis& axis = checked.axes[kResizeAxes - rank + i];
    axis = {inputs, take("starts", starts, outputs), take("counts", counts, outputs), {}};
    Index taps = 0;
    for (Index n = 0; n < outputs; ++n) {
      const Index start = axis.starts[n], count = axis.counts[n];
      require(0 <= start && start <= inputs && 0 <= count && count <= inputs - start,
              "starts and counts give a run that leaves x, of shape ", x.shape);
      require(count <= weights.size - taps, "weights has fewer entries than counts adds up to");
      taps += count;
    }
    axis.weights = take("weights", weights, taps);
  }
  require(starts.size + counts.size + weights.size == 0,
          "starts, counts or weights has too many entries for y");
  return checked;
}

}  // namespace

constinit const Target<ResizeCall> kResize{"gradops_resize_v1", resize};

}  // namespace gradops
