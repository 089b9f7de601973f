// Checks calls of the convolution passes and the bias gradient.
#include "common/targets.h"

namespace gradops::parse {
namespace {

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
  const ConvGeometry geometry =
      conv_geometry(pass, x.shape, w.shape, y.shape, attributes, call.integer("groups"), flags);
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

Operation conv(ConvPass pass, const Call& call) {
  call.check_counts({2, 3});
  const Buffer &source = call.operands[0], &w = call.operands[1], &result = call.results[0];
  const bool forward = pass == ConvPass::kForward;
  const ConvGeometry geometry =
      checked_geometry(call, pass, forward ? source : result, w, forward ? result : source);
  const Operand bias = checked_bias(call, geometry.groups * group_results(geometry, pass));
  return ConvCall{pass, geometry, {source.operand(), w.operand(), bias, result.result()}};
}

}  // namespace

Operation conv_forward(const Call& call) { return conv(ConvPass::kForward, call); }

Operation conv_input_grad(const Call& call) { return conv(ConvPass::kInputGrad, call); }

Operation conv_weight_grad(const Call& call) {
  call.check_counts({2, 2});
  const Buffer &x = call.operands[0], &dy = call.operands[1], &dw = call.results[0];
  const ConvGeometry geometry = checked_geometry(call, ConvPass::kWeightGrad, x, dw, dy);
  return WeightGradCall{geometry, {x.operand(), dy.operand(), dw.result()}};
}

Operation bias_grad(const Call& call) {
  call.check_counts({1, 1});
  const Buffer &dy = call.operands[0], &dbias = call.results[0];
  const bool channels_first = call.optional_flag("channels_first");
  check_shape("dy", dy.shape, channels_first ? 3 : 2, kAxes + 2);
  check_shape("dbias", dbias.shape, 2, 2);
  call.check_operand("dy", dy);
  const Index rank = dy.shape.size, channel_axis = channels_first ? 2 : rank - 1;
  require(dy.shape[channel_axis] == dbias.channels(), "dy has shape ", dy.shape,
          " and dbias has shape ", dbias.shape, "; their channels differ");
  return BiasGradCall{dbias.problems(), product(dy.shape.slice({1, channel_axis})),
                      dbias.channels(), dy.operand(),
                      dbias.data,       product(dy.shape.slice({channel_axis + 1, rank}))};
}

}  // namespace gradops::parse
