#include "common/geometry.h"

#include "common/check.h"

namespace gradops {
namespace {

// Problems, batch and channels.
constexpr Index kOtherAxes = 3;

void check_attribute(const char* name, Shape values, Index rank, Index least) {
  require(values.size == rank, name, " is ", values, "; it needs one entry for each of ", rank,
          " spatial axes");
  for (Index value : values) {
    require(least <= value && value <= kLargestSize, name, " is ", values,
            "; entries must be from ", least, " to 2**40");
  }
}

Window checked_window(Shape x, Shape y, const WindowAttributes& attributes) {
  check_shape("x", x, kOtherAxes + 1, kOtherAxes + 3);
  check_shape("y", y, x.size, x.size);
  require(x[1] == y[1], "x has shape ", x, " and y has shape ", y, "; their batch sizes differ");
  const Index rank = x.size - kOtherAxes;
  check_attribute("window", attributes.window, rank, 1);
  check_shape("window", attributes.window, rank, rank);
  check_attribute("stride", attributes.stride, rank, 1);
  check_attribute("dilation", attributes.dilation, rank, 1);
  check_attribute("padding_low", attributes.padding_low, rank, -kLargestSize);
  check_attribute("padding_high", attributes.padding_high, rank, -kLargestSize);
  check_attribute("overhang", attributes.overhang, rank, -kLargestSize);

  Window window;
  window.axes[0].input = window.axes[0].output = x[1];
  for (Index i = 0; i < rank; ++i) {
    Axis& axis = window.axes[kAxes - rank + i];
    axis = {.input = x[2 + i],
            .output = y[2 + i],
            .window = attributes.window[i],
            .stride = attributes.stride[i],
            .dilation = attributes.window[i] == 1 ? 1 : attributes.dilation[i],
            .low = attributes.padding_low[i],
            .high = attributes.padding_high[i]};
    require(axis.window - 1 <= kLargestSize / axis.dilation, "window ", attributes.window,
            " with dilation ", attributes.dilation, " spans more than 2**40 elements");
    const Index padded = axis.input + axis.low + axis.high + attributes.overhang[i];
    const Index outputs = padded < axis.extent() ? 0 : (padded - axis.extent()) / axis.stride + 1;
    require(axis.output == outputs, "y has shape ", y, ", but x of shape ", x,
            " with this window, stride, dilation and padding gives ", outputs,
            " along spatial axis ", i);
    // A lone window has no stride. This one gives every input at most one tap.
    if (outputs <= 1) axis.stride = axis.extent();
  }
  return window;
}

}  // namespace

ConvGeometry conv_geometry(ConvPass pass, Shape x, Shape w, Shape y, WindowAttributes attributes,
                           Index groups) {
  check_shape("x", x, kOtherAxes + 1, kOtherAxes + 3);
  check_shape("w", w, x.size, x.size);
  const Index rank = x.size - kOtherAxes, no_overhang[kAxes] = {};
  attributes.window = w.slice({1, 1 + rank});
  attributes.overhang = {no_overhang, rank};
  const Window window = checked_window(x, y, attributes);

  const Index problems = (pass == ConvPass::kForward ? y : pass == ConvPass::kInputGrad ? x : w)[0];
  check_problems("x", x, problems);
  check_problems("w", w, problems);
  check_problems("y", y, problems);

  const Index last = x.size - 1;
  require(groups >= 1 && x[last] % groups == 0 && y[last] % groups == 0, "groups is ", groups,
          "; it must divide the ", x[last], " channels of x and the ", y[last], " of y");
  require(w[last - 1] == x[last] / groups && w[last] == y[last], "w has shape ", w,
          "; with groups=", groups, " its channel axes must be ", x[last] / groups, " and ",
          y[last]);
  return {window, problems, w[0], groups, w[last - 1], y[last] / groups};
}

PoolGeometry pool_geometry(Shape x, Shape y, const WindowAttributes& attributes) {
  const Window window = checked_window(x, y, attributes);
  const Index last = x.size - 1;
  require(x[last] == y[last], "x has shape ", x, " and y has shape ", y, "; their channels differ");
  return {window, x[last]};
}

}  // namespace gradops
