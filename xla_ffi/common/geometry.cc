#include "common/geometry.h"

#include "common/check.h"

namespace gradops {
namespace {

// Problems, batch and channels.
constexpr Index kOtherAxes = 3;

void check_attribute(const char* name, Shape values, Index rank, Index least) {
  require(values.size == rank, name, " is ", values, "; it needs one entry for each of ", rank,
          " axes");
  for (Index value : values) {
    require(least <= value && value <= kLargestSize, name, " is ", values,
            "; entries must be from ", least, " to 2**40");
  }
}

// Returns the number of spatial axes.
Index check_batches(Shape x, Shape y, const char* y_name) {
  check_shape("x", x, kOtherAxes + 1, kOtherAxes + 3);
  check_shape(y_name, y, x.size, x.size);
  require(x[1] == y[1], "x has shape ", x, " and ", y_name, " has shape ", y,
          "; their batch sizes differ");
  return x.size - kOtherAxes;
}

Index same_channels(Shape x, Shape y) {
  const Index last = x.size - 1;
  require(x[last] == y[last], "x has shape ", x, " and y has shape ", y, "; their channels differ");
  return x[last];
}

Window checked_window(Shape x, Shape y, const WindowAttributes& attributes,
                      const char* y_name = "y", bool channels_first = false) {
  const Index rank = check_batches(x, y, y_name), first = channels_first ? 3 : 2;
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
    axis = {.input = x[first + i],
            .output = y[first + i],
            .window = attributes.window[i],
            .stride = attributes.stride[i],
            .dilation = attributes.window[i] == 1 ? 1 : attributes.dilation[i],
            .low = attributes.padding_low[i],
            .high = attributes.padding_high[i]};
    require(axis.window - 1 <= kLargestSize / axis.dilation, "window ", attributes.window,
            " with dilation ", attributes.dilation, " spans more than 2**40 elements");
    const Index padded = axis.input + axis.low + axis.high + attributes.overhang[i];
    const Index outputs = padded < axis.extent() ? 0 : (padded - axis.extent()) / axis.stride + 1;
    require(axis.output == outputs, y_name, " has shape ", y, ", but x of shape ", x,
            " with this window, stride, dilation and padding gives ", outputs,
            " along spatial axis ", i);
    // A lone window has no stride. This one gives every input at most one tap.
    if (outputs <= 1) axis.stride = axis.extent();
  }
  return window;
}

}  // namespace

Index product(Shape shape) {
  Index elements = 1;
  for (Index size : shape) elements *= size;
  return elements;
}

ConvGeometry conv_geometry(ConvPass pass, Shape x, Shape w, Shape y, WindowAttributes attributes,
                           Index groups, ConvFlags flags) {
  check_shape("x", x, kOtherAxes + 1, kOtherAxes + 3);
  check_shape("w", w, x.size, x.size);
  const Index rank = x.size - kOtherAxes, no_overhang[kAxes] = {};
  const Index first_tap = flags.filters_first ? 3 : 1;
  attributes.window = w.slice({first_tap, first_tap + rank});
  attributes.overhang = {no_overhang, rank};
  const Window window = checked_window(x, y, attributes, "y", flags.channels_first);

  const Index problems = (pass == ConvPass::kForward ? y : pass == ConvPass::kInputGrad ? x : w)[0];
  check_problems("x", x, problems);
  check_problems("w", w, problems);
  check_problems("y", y, problems);

  const Index last = x.size - 1, channel_axis = flags.channels_first ? 2 : last;
  const Index inputs = x[channel_axis], outputs = y[channel_axis];
  require(groups >= 1 && inputs % groups == 0 && outputs % groups == 0, "groups is ", groups,
          "; it must divide the ", inputs, " channels of x and the ", outputs, " of y");
  require(w[flags.filters_first ? 2 : last - 1] == inputs / groups &&
              w[flags.filters_first ? 1 : last] == outputs,
          "w has shape ", w, "; with groups=", groups, " its channel axes must be ",
          inputs / groups, " for inputs and ", outputs, " for outputs");
  return {window, problems, w[0], groups, inputs / groups, outputs / groups, flags};
}

PoolGeometry pool_geometry(Shape x, Shape y, const WindowAttributes& attributes) {
  return {checked_window(x, y, attributes), same_channels(x, y)};
}

PoolGeometry adaptive_geometry(Shape x, Shape y) {
  const Index rank = check_batches(x, y, "y");
  Window window;
  window.axes[0] = {x[1], y[1]};
  for (Index i = 0; i < rank; ++i) window.axes[kAxes - rank + i] = {x[2 + i], y[2 + i]};
  return {window, same_channels(x, y), true};
}

PoolGeometry patch_geometry(Shape x, Shape cols, const WindowAttributes& attributes,
                            bool channels_first) {
  const Window window = checked_window(x, cols, attributes, "cols", channels_first);
  const Index axis = channels_first ? 2 : x.size - 1;
  require(cols[axis] % window.taps() == 0 && cols[axis] / window.taps() == x[axis],
          "cols has shape ", cols, "; x of shape ", x, " needs ", window.taps(),
          " columns for each channel");
  for (Index overhang : attributes.overhang) {
    require(overhang == 0, "overhang is ", attributes.overhang, "; patches have none");
  }
  return {window, x[axis]};
}

PadGeometry pad_geometry(const Shape* x, Shape y, Shape padding_low, Shape padding_high) {
  check_shape("y", y, 1, kMostPadAxes);
  if (x) check_shape("x", *x, y.size, y.size);
  check_attribute("padding_low", padding_low, y.size - 1, -kLargestSize);
  check_attribute("padding_high", padding_high, y.size - 1, -kLargestSize);
  PadGeometry geometry{.rank = 1, .input = {1}, .output = {1}, .low = {0}, .outputs = 1};
  for (Index i = 1; i < y.size; ++i) {
    const Index input = y[i] - padding_low[i - 1] - padding_high[i - 1];
    require(x ? (*x)[i] == input : input >= 0, "y has shape ", y, ", which padding_low ",
            padding_low, " and padding_high ", padding_high, " do not make from ",
            x ? "x" : "any shape", " along axis ", i);
    // An axis that misses the input can start just past it, which keeps the products below small.
    const Index low = clamp(padding_low[i - 1], -input, y[i]);
    geometry.outputs *= y[i];
    int last = geometry.rank - 1;
    // Without x its sizes are unchecked, so merging them could overflow.
    if (low == 0 && input == y[i] && geometry.input[last] <= kLargestSize / max(input, 1)) {
      geometry.input[last] *= input;
      geometry.output[last] *= input;
      geometry.low[last] *= input;
      continue;
    }
    last = geometry.rank++;
    geometry.input[last] = input;
    geometry.output[last] = y[i];
    geometry.low[last] = low;
  }
  return geometry;
}

}  // namespace gradops
