// Handlers of the operators that only move elements, and of their transposes.
#include "cpu/handlers.h"
#include "cpu/pad.h"
#include "cpu/patches.h"

namespace gradops {
namespace {

const char* patches(bool backward, const Call& call, const Machine& machine,
                    const ThreadPool& pool) {
  call.check_counts({1, 1});
  const Buffer &source = call.operands[0], &result = call.results[0];
  const bool channels_first = call.flag("channels_first");
  const PoolGeometry geometry =
      patch_geometry((backward ? result : source).shape, (backward ? source : result).shape,
                     call.window_attributes(), channels_first);
  call.check_operand(backward ? "cols" : "x", source);
  run_patches({backward ? PoolPass::kCol2im : PoolPass::kIm2col, geometry, result.problems(),
               source.operand(), result.result()},
              channels_first, machine, pool);
  return "patches";
}

void check_scalars(const char* name, const Call& call, const Buffer& scalars) {
  check_shape(name, scalars.shape, 1, 1);
  call.check_operand(name, scalars);
}

}  // namespace

const char* im2col(const Call& call, const Machine& machine, const ThreadPool& pool) {
  return patches(false, call, machine, pool);
}

const char* col2im(const Call& call, const Machine& machine, const ThreadPool& pool) {
  return patches(true, call, machine, pool);
}

const char* pad(const Call& call, const Machine& machine, const ThreadPool& pool) {
  call.check_counts({2, 2});
  const Buffer &x = call.operands[0], &value = call.operands[1], &y = call.results[0];
  const PadGeometry geometry =
      pad_geometry(&x.shape, y.shape, call.integers("padding_low"), call.integers("padding_high"));
  call.check_operand("x", x);
  check_scalars("value", call, value);
  run_pad(geometry, y.problems(), x.operand(), value.operand(), y.result(), machine, pool);
  return "pad";
}

const char* pad_value_grad(const Call& call, const Machine& machine, const ThreadPool& pool) {
  call.check_counts({1, 1});
  const Buffer &dy = call.operands[0], &dvalue = call.results[0];
  const PadGeometry geometry =
      pad_geometry(nullptr, dy.shape, call.integers("padding_low"), call.integers("padding_high"));
  check_scalars("dvalue", call, dvalue);
  call.check_operand("dy", dy);
  run_border_sum(geometry, dvalue.problems(), dy.operand(), dvalue.data, machine, pool);
  return "pad";
}

}  // namespace gradops
