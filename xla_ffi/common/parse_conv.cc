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
  const ConvGeometry geometry =
      conv_geometry(pass, x.shape, w.shape, y.shape, attributes, call.integer("groups"));
  call.check_operand("x", x);
  call.check_operand("w", w);
  call.check_operand("y", y);
  return geometry;
}

Operand checked_bias(const Call& call) {
  if (call.operands.size() < 3) return {};
  const Buffer& bias = call.operands[2];
  check_shape("bias", bias.shape, 2, 2);
  call.check_operand("bias", bias);
  require(bias.channels() == call.results[0].channels(), "bias has shape ", bias.shape,
          "; the result has ", call.results[0].channels(), " channels");
  return bias.operand();
}

Operation conv(ConvPass pass, const Call& call) {
  call.check_counts({2, 3});
  const Buffer &source = call.operands[0], &w = call.operands[1], &result = call.results[0];
  const bool forward = pass == ConvPass::kForward;
  const ConvGeometry geometry =
      checked_geometry(call, pass, forward ? source : result, w, forward ? result : source);
  return ConvCall{
      pass, geometry, {source.operand(), w.operand(), checked_bias(call), result.result()}};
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
  check_shape("dy", dy.shape, 2, kAxes + 2);
  check_shape("dbias", dbias.shape, 2, 2);
  call.check_operand("dy", dy);
  require(dy.channels() == dbias.channels(), "dy has shape ", dy.shape, " and dbias has shape ",
          dbias.shape, "; their channels differ");
  const Index pixels = product(dy.shape.slice({1, dy.shape.size - 1}));
  return BiasGradCall{dbias.problems(), pixels, dy.channels(), dy.operand(), dbias.data};
}

}  // namespace gradops::parse
