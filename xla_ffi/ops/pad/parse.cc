// Checks calls of padding.
#include "ops/pad/targets.h"

namespace gradops {
namespace {

// x may be null, where only the padded array is at hand.
PadGeometry pad_geometry(const Shape* x, Shape y, Shape padding_low, Shape padding_high) {
  check_shape("y", y, 1, kMostAxes);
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

void check_scalars(const char* name, const Call& call, const Buffer& scalars) {
  check_shape(name, scalars.shape, 1, 1);
  call.check_operand(name, scalars);
}

PadCall pad(const Call& call) {
  call.check_counts({2, 2});
  const Buffer &x = call.operands[0], &value = call.operands[1], &y = call.results[0];
  const PadGeometry geometry =
      pad_geometry(&x.shape, y.shape, call.integers("padding_low"), call.integers("padding_high"));
  call.check_operand("x", x);
  check_scalars("value", call, value);
  return PadCall{geometry, y.problems(), x.operand(), value.operand(), y.result()};
}

BorderSumCall pad_value_grad(const Call& call) {
  call.check_counts({1, 1});
  const Buffer &dy = call.operands[0], &dvalue = call.results[0];
  const PadGeometry geometry =
      pad_geometry(nullptr, dy.shape, call.integers("padding_low"), call.integers("padding_high"));
  check_scalars("dvalue", call, dvalue);
  call.check_operand("dy", dy);
  return BorderSumCall{geometry, dvalue.problems(), dy.operand(), dvalue.data};
}

template <bool kGradient>
CopyPadCall pad_with_copies(const Call& call) {
  call.check_counts({1, 1});
  const Buffer &source = call.operands[0], &result = call.results[0];
  const Shape x = (kGradient ? result : source).shape, y = (kGradient ? source : result).shape;
  const Shape low = call.integers("padding_low"), high = call.integers("padding_high");
  pad_geometry(&x, y, low, high);
  call.check_operand(kGradient ? "dy" : "x", source);
  const PaddingMode mode = call.padding_mode("mode");
  require(mode != PaddingMode::kConstant, "mode must be given, and not be 0");
  CopyPadGeometry geometry{
      mode, 1, {1}, {1}, {0}, 1, product(x.slice({1, x.size})), product(y.slice({1, y.size}))};
  bool merges = true;
  for (Index i = 1; i < y.size; ++i) {
    require(x[i] > 0 || y[i] == 0, "x has shape ", x, "; an empty axis has no cells to copy");
    const bool is_plain = low[i - 1] == 0 && high[i - 1] == 0;
    if (!merges || !is_plain) {
      geometry.input[geometry.rank] = geometry.output[geometry.rank] = 1;
      geometry.low[geometry.rank++] = low[i - 1];
    }
    geometry.input[geometry.rank - 1] *= x[i], geometry.output[geometry.rank - 1] *= y[i];
    merges = is_plain;
  }
  if (merges && geometry.rank > 1) geometry.cell = geometry.input[--geometry.rank];
  return {geometry, kGradient, result.problems(), source.operand(), result.result()};
}

}  // namespace

constinit const Target<CopyPadCall> kPadWithCopies{"gradops_pad_repeat_v1", pad_with_copies<false>};
constinit const Target<CopyPadCall> kSumCopies{"gradops_pad_repeat_grad_v1", pad_with_copies<true>};
constinit const Target<PadCall> kPad{"gradops_pad_v1", pad};
constinit const Target<BorderSumCall> kPadValueGrad{"gradops_pad_value_grad_v1", pad_value_grad};

}  // namespace gradops
