// Handlers of the convolution passes and the bias gradient.
#include "cpu/conv.h"
#include "cpu/handlers.h"
#include "cpu/sums.h"

namespace gradops {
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

const char* conv(ConvPass pass, const Call& call, const Machine& machine, const ThreadPool& pool) {
  call.check_counts({2, 3});
  const Buffer &source = call.operands[0], &w = call.operands[1], &result = call.results[0];
  const bool forward = pass == ConvPass::kForward;
  const ConvGeometry geometry =
      checked_geometry(call, pass, forward ? source : result, w, forward ? result : source);
  return run_conv(geometry, pass,
                  {source.operand(), w.operand(), checked_bias(call), result.result()}, machine,
                  pool);
}

}  // namespace

const char* conv_forward(const Call& call, const Machine& machine, const ThreadPool& pool) {
  return conv(ConvPass::kForward, call, machine, pool);
}

const char* conv_input_grad(const Call& call, const Machine& machine, const ThreadPool& pool) {
  return conv(ConvPass::kInputGrad, call, machine, pool);
}

const char* conv_weight_grad(const Call& call, const Machine& machine, const ThreadPool& pool) {
  call.check_counts({2, 2});
  const Buffer &x = call.operands[0], &dy = call.operands[1], &dw = call.results[0];
  const ConvGeometry geometry = checked_geometry(call, ConvPass::kWeightGrad, x, dw, dy);
  return run_weight_grad(geometry, {x.operand(), dy.operand(), dw.result()}, machine, pool);
}

const char* bias_grad(const Call& call, const Machine& machine, const ThreadPool& pool) {
  call.check_counts({1, 1});
  const Buffer &dy = call.operands[0], &dbias = call.results[0];
  check_shape("dy", dy.shape, 2, kAxes + 2);
  check_shape("dbias", dbias.shape, 2, 2);
  call.check_operand("dy", dy);
  require(dy.channels() == dbias.channels(), "dy has shape ", dy.shape, " and dbias has shape ",
          dbias.shape, "; their channels differ");
  const Index pixels = product(dy.shape.slice({1, dy.shape.size - 1}));
  run_bias_grad(dy.operand(), dbias.problems(), pixels, dy.channels(), dbias.data, machine, pool);
  return "bias";
}

}  // namespace gradops
