// Checks calls of the operators that only move elements, and of their transposes.
#include "common/targets.h"

namespace gradops::parse {
namespace {

Operation patches(bool backward, const Call& call) {
  call.check_counts({1, 1});
  const Buffer &source = call.operands[0], &result = call.results[0];
  const bool channels_first = call.flag("channels_first");
  const PoolGeometry geometry =
      patch_geometry((backward ? result : source).shape, (backward ? source : result).shape,
                     call.window_attributes(), channels_first);
  call.check_operand(backward ? "cols" : "x", source);
  return PoolCall{.pass = backward ? PoolPass::kCol2im : PoolPass::kIm2col,
                  .geometry = geometry,
                  .problems = result.problems(),
                  .source = source.operand(),
                  .result = result.result(),
                  .channels_first = channels_first};
}

void check_scalars(const char* name, const Call& call, const Buffer& scalars) {
  check_shape(name, scalars.shape, 1, 1);
  call.check_operand(name, scalars);
}

}  // namespace

Operation im2col(const Call& call) { return patches(false, call); }

Operation col2im(const Call& call) { return patches(true, call); }

Operation pad(const Call& call) {
  call.check_counts({2, 2});
  const Buffer &x = call.operands[0], &value = call.operands[1], &y = call.results[0];
  const PadGeometry geometry =
      pad_geometry(&x.shape, y.shape, call.integers("padding_low"), call.integers("padding_high"));
  call.check_operand("x", x);
  check_scalars("value", call, value);
  return PadCall{geometry, y.problems(), x.operand(), value.operand(), y.result()};
}

Operation pad_value_grad(const Call& call) {
  call.check_counts({1, 1});
  const Buffer &dy = call.operands[0], &dvalue = call.results[0];
  const PadGeometry geometry =
      pad_geometry(nullptr, dy.shape, call.integers("padding_low"), call.integers("padding_high"));
  check_scalars("dvalue", call, dvalue);
  call.check_operand("dy", dy);
  return BorderSumCall{geometry, dvalue.problems(), dy.operand(), dvalue.data};
}

}  // namespace gradops::parse
