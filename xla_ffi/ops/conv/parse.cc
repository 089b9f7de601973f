// Checks calls of convolution's passes.
#include "ops/conv/targets.h"

namespace gradops {
namespace {

ConvGeometry conv_geometry(ConvPass pass, Shape x, Shape w, Shape y, WindowAttributes attributes,
                           Index groups, ConvFlags flags, bool mirrored) {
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
  require(groups == 1 || !mirrored, "mirrored is set; it needs groups=1, not ", groups);
  Index input_axis = flags.filters_first ? 2 : last - 1,
        output_axis = flags.filters_first ? 1 : last;
  if (mirrored) std::swap(input_axis, output_axis);
  require(w[input_axis] == inputs / groups && w[output_axis] == outputs, "w has shape ", w,
          "; with groups=", groups, " its channel axes must be ", inputs / groups,
          " for inputs and ", outputs, " for outputs");
  return {window, problems, w[0], groups, inputs / groups, outputs / groups, flags, mirrored};
}

ConvGeometry checked_geometry(const Call& call, ConvPass pass, const Buffer& x, const Buffer& w,
                              const Buffer& y) {
  const WindowAttributes attributes{{},
                                    call.integers("stride"),
                                    call.integers("dilation"),
                                    call.integers("padding_low"),
                                    call.integers("padding_high"),
                                    {}};
  const ConvFlags flags{call.optional_flag("channels_first"), call.optional_flag("filters_first"),
                        call.optional_flag("winograd")};
  ConvGeometry geometry =
      conv_geometry(pass, x.shape, w.shape, y.shape, attributes, call.integer("groups"), flags,
                    call.optional_flag("mirrored"));
  const PaddingMode mode = call.padding_mode("padding_mode");
  double padded = 1.0 * geometry.problems * geometry.in_channels();
  for (Axis& axis : geometry.window.axes) {
    require(mode == PaddingMode::kConstant || axis.input > 0 || max(axis.low, axis.high) <= 0,
            "x has shape ", x.shape, "; padding_mode cannot copy the cells of an empty axis");
    axis.mode = mode;
    padded *= axis.input + max(axis.low, 0) + max(axis.high, 0);
  }
  require(mode == PaddingMode::kConstant || padded <= kLargestSize,
          "with a padding_mode, the padded x may have at most ", kLargestSize, " elements");
  call.check_operand("x", x);
  call.check_operand("w", w);
  call.check_operand("y", y);
  return geometry;
}

Operand checked_bias(const Call& call, Index channels) {
  if (call.operands.size() < 3) return {};
  const Buffer& bias = call.operands[2];
  check_shape("bias", bias.shape, 2, 2);
  call.check_operand("bias", bias);
  require(bias.channels() == channels, "bias has shape ", bias.shape, "; the result has ", channels,
          " channels");
  return bias.operand();
}

template <ConvPass kPass>
ConvCall conv(const Call& call) {
  call.check_counts({2, 3});
  const Buffer &source = call.operands[0], &w = call.operands[1], &result = call.results[0];
  const bool forward = kPass == ConvPass::kForward;
  const ConvGeometry geometry =
      checked_geometry(call, kPass, forward ? source : result, w, forward ? result : source);
  const Operand bias = checked_bias(call, geometry.groups * group_results(geometry, kPass));
  return ConvCall{kPass, geometry, {source.operand(), w.operand(), bias, result.result()}};
}

WeightGradCall conv_weight_grad(const Call& call) {
  // A third operand is not read. It only makes XLA start the call later.
  call.check_counts({2, 3});
  const Buffer &x = call.operands[0], &dy = call.operands[1], &dw = call.results[0];
  const ConvGeometry geometry = checked_geometry(call, ConvPass::kWeightGrad, x, dw, dy);
  return WeightGradCall{geometry, {x.operand(), dy.operand(), dw.result()}};
}

// (dy, w, x) -> (dx, dw) or (dx, dw, dbias)
BackwardCall conv_backward(const Call& call) {
  call.check_counts({3, 3}, {2, 3});
  const Buffer &dy = call.operands[0], &w = call.operands[1], &x = call.operands[2];
  const Buffer &dx = call.results[0], &dw = call.results[1];
  const ConvGeometry geometry = checked_geometry(call, ConvPass::kInputGrad, dx, w, dy);
  const Index problems = geometry.problems;
  check_companion("x", x, dx.dtype, dx, problems);
  check_companion("dw", dw, dx.dtype, w, problems);
  require(dw.problems() == problems, "dw has shape ", dw.shape, "; dx has ", problems, " problems");
  void* dbias = nullptr;
  if (call.results.size() == 3) {
    const Buffer& sums = call.results[2];
    check_shape("dbias", sums.shape, 2, 2);
    call.check_operand("dbias", sums);
    require(sums.problems() == problems && sums.channels() == geometry.out_channels(),
            "dbias has shape ", sums.shape, "; dx has ", problems, " problems, and dy ",
            geometry.out_channels(), " channels");
    dbias = sums.data;
  }
  return {geometry, {x.operand(), dy.operand(), dw.result()}, w.operand(), dx.result(), dbias};
}

}  // namespace

constinit const Target<ConvCall> kConvForward{"gradops_conv_forward_v1", conv<ConvPass::kForward>};
constinit const Target<ConvCall> kConvInputGrad{"gradops_conv_input_grad_v1",
                                                conv<ConvPass::kInputGrad>};
constinit const Target<WeightGradCall> kConvWeightGrad{"gradops_conv_weight_grad_v1",
                                                       conv_weight_grad};
constinit const Target<BackwardCall> kConvBackward{"gradops_conv_backward_v1", conv_backward};

}  // namespace gradops
