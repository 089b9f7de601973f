// FFI handlers of the convolution passes and the bias gradient.
#include "cpu/conv.h"
#include "cpu/handler_support.h"
#include "cpu/sums.h"

namespace gradops {
namespace {

constexpr const char* kConvTargets[] = {"gradops_conv_forward_v1", "gradops_conv_input_grad_v1",
                                        "gradops_conv_weight_grad_v1"};
constexpr char kBiasGradTarget[] = "gradops_bias_grad_v1";

Operand checked_bias(ffi::RemainingArgs rest, const ffi::AnyBuffer& result) {
  if (rest.empty()) return {};
  const auto bias = rest.get<ffi::AnyBuffer>(0);
  require(rest.size() == 1 && bias.has_value(), "only a bias may follow the two operands");
  const Shape shape = shape_of(*bias);
  check_same_type("bias", *bias, result);
  check_shape("bias", shape, 2, 2);
  check_problems("bias", shape, result.dimensions().front());
  require(shape[1] == result.dimensions().back(), "bias has shape ", shape, "; the result has ",
          result.dimensions().back(), " channels");
  return to_operand(*bias);
}

template <ConvPass kPass>
ffi::Error conv(ffi::ThreadPool xla_pool, ffi::AnyBuffer first, ffi::AnyBuffer second,
                ffi::RemainingArgs rest, ffi::Result<ffi::AnyBuffer> result, Ints stride,
                Ints dilation, Ints padding_low, Ints padding_high, Index groups) {
  const auto body = [&](const Machine& machine, const ThreadPool& pool) {
    const ffi::AnyBuffer& x = kPass == ConvPass::kInputGrad ? *result : first;
    const ffi::AnyBuffer& w = kPass == ConvPass::kWeightGrad ? *result : second;
    const ffi::AnyBuffer& y = kPass == ConvPass::kForward     ? *result
                              : kPass == ConvPass::kInputGrad ? first
                                                              : second;
    check_same_type("x", x, *result);
    check_same_type("w", w, *result);
    check_same_type("y", y, *result);
    const ConvGeometry geometry = conv_geometry(kPass, shape_of(x), shape_of(w), shape_of(y),
                                                {{},
                                                 to_shape(stride),
                                                 to_shape(dilation),
                                                 to_shape(padding_low),
                                                 to_shape(padding_high),
                                                 {}},
                                                groups);
    if constexpr (kPass == ConvPass::kWeightGrad) {
      require(rest.empty(), "the weight gradient takes no bias");
      return run_weight_grad(geometry, {to_operand(x), to_operand(y), to_result(w)}, machine, pool);
    }
    const ConvArrays arrays{to_operand(first), to_operand(w), checked_bias(rest, *result),
                            to_result(*result)};
    return run_conv(geometry, kPass, arrays, machine, pool);
  };
  return serve(kConvTargets[static_cast<int>(kPass)], xla_pool, *result, std::ref(body));
}

auto bind_conv() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .Arg<ffi::AnyBuffer>()
      .Arg<ffi::AnyBuffer>()
      .RemainingArgs()
      .Ret<ffi::AnyBuffer>()
      .Attr<Ints>("stride")
      .Attr<Ints>("dilation")
      .Attr<Ints>("padding_low")
      .Attr<Ints>("padding_high")
      .Attr<Index>("groups");
}

template <ConvPass kPass>
Target conv_target() {
  return make_target<bind_conv, conv<kPass>>(kConvTargets[static_cast<int>(kPass)]);
}

ffi::Error bias_grad(ffi::ThreadPool xla_pool, ffi::AnyBuffer dy,
                     ffi::Result<ffi::AnyBuffer> dbias) {
  const auto body = [&](const Machine& machine, const ThreadPool& pool) {
    const Shape shape = shape_of(dy), result = shape_of(*dbias);
    check_same_type("dy", dy, *dbias);
    check_shape("dy", shape, 2, kAxes + 2);
    check_shape("dbias", result, 2, 2);
    check_problems("dy", shape, result[0]);
    require(result[1] == shape[shape.size - 1], "dy has shape ", shape, " and dbias has shape ",
            result, "; their channels differ");
    Index pixels = 1;
    for (Index size : shape.slice({1, shape.size - 1})) pixels *= size;
    run_bias_grad(to_operand(dy), result[0], pixels, result[1], dbias->untyped_data(), machine,
                  pool);
    return "bias";
  };
  return serve(kBiasGradTarget, xla_pool, *dbias, std::ref(body));
}

auto bind_bias_grad() {
  return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>();
}

}  // namespace

std::vector<Target> conv_targets() {
  return {conv_target<ConvPass::kForward>(), conv_target<ConvPass::kInputGrad>(),
          conv_target<ConvPass::kWeightGrad>(),
          make_target<bind_bias_grad, bias_grad>(kBiasGradTarget)};
}

}  // namespace gradops
