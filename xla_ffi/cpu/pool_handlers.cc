// FFI handlers of the pools.
#include <cmath>
#include <limits>

#include "cpu/handler_support.h"
#include "cpu/pool.h"

namespace gradops {
namespace {

constexpr const char* kPoolTargets[] = {"gradops_max_pool_v1", "gradops_max_pool_gather_v1",
                                        "gradops_max_pool_scatter_v1", "gradops_avg_pool_v1",
                                        "gradops_avg_pool_grad_v1"};

template <class T>
T attribute(const ffi::Dictionary& attributes, const char* name) {
  const auto value = attributes.get<T>(name);
  require(value.has_value(), "attribute ", name, " is missing or has the wrong type");
  return *value;
}

PoolCall checked_call(PoolPass pass, const ffi::AnyBuffer& source, const ffi::AnyBuffer& result,
                      const ffi::Dictionary& attributes) {
  const auto per_axis = [&](const char* name) {
    return to_shape(attribute<Ints>(attributes, name));
  };
  const bool backward = is_backward(pass);
  const PoolGeometry geometry =
      pool_geometry(shape_of(backward ? result : source), shape_of(backward ? source : result),
                    {per_axis("window"), per_axis("stride"), per_axis("dilation"),
                     per_axis("padding_low"), per_axis("padding_high"), per_axis("overhang")});
  const Index problems = result.dimensions().front();
  check_same_type(backward ? "y" : "x", source, result);
  check_problems(backward ? "y" : "x", shape_of(source), problems);
  return {pass, geometry, problems, to_operand(source), to_result(result)};
}

void add_winners(PoolCall& call, const ffi::AnyBuffer& winners, const ffi::AnyBuffer& y) {
  const Shape shape = shape_of(winners), outputs = shape_of(y);
  require(
      shape.size == outputs.size && std::equal(shape.begin() + 1, shape.end(), outputs.begin() + 1),
      "winners has shape ", shape, "; it must have y's, ", outputs);
  check_problems("winners", shape, call.problems);
  require(call.pass != PoolPass::kMax || shape[0] == call.problems, "winners has shape ", shape,
          "; as a result it must have y's, ", outputs);
  // The largest byte stands for a window without a winner.
  const Index taps = call.geometry.window.taps();
  require(taps <= std::numeric_limits<std::int32_t>::max(), "window has ", taps,
          " taps; winners can tell at most 2**31 - 1 apart");
  const ffi::DataType type = taps <= 255 ? ffi::U8 : ffi::S32;
  require(winners.element_type() == type, "winners has dtype ", winners.element_type(), "; ", taps,
          " taps need ", type);
  call.winners = to_result(winners);
  call.winner_bytes = ffi::ByteWidth(type);
}

template <PoolPass kPass>
ffi::Error pool(ffi::ThreadPool xla_pool, ffi::AnyBuffer source, ffi::RemainingArgs more_operands,
                ffi::Result<ffi::AnyBuffer> result, ffi::RemainingRets more_results,
                ffi::Dictionary attributes) {
  const auto body = [&](const Machine& machine, const ThreadPool& pool) {
    constexpr bool kReadsWinners =
        kPass == PoolPass::kGatherWinners || kPass == PoolPass::kScatterWinners;
    require(more_operands.size() == kReadsWinners, "takes ", 1 + kReadsWinners, " operands, not ",
            1 + more_operands.size());
    require(more_results.size() <= (kPass == PoolPass::kMax), "cannot give ",
            1 + more_results.size(), " results");
    PoolCall call = checked_call(kPass, source, *result, attributes);
    if (kReadsWinners) {
      add_winners(call, more_operands.get<ffi::AnyBuffer>(0).value(),
                  is_backward(kPass) ? source : *result);
    } else if (!more_results.empty()) {
      add_winners(call, *more_results.get<ffi::AnyBuffer>(0).value(), *result);
    } else if (kPass != PoolPass::kMax) {
      call.count_padding = attribute<bool>(attributes, "count_include_pad");
      call.divisor = attribute<double>(attributes, "divisor");
      require(std::isfinite(call.divisor), "divisor is ", call.divisor, "; it must be finite");
    }
    run_pool(call, machine, pool);
    return "pool";
  };
  return serve(kPoolTargets[static_cast<int>(kPass)], xla_pool, *result, std::ref(body));
}

auto bind_pool() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .Arg<ffi::AnyBuffer>()
      .RemainingArgs()
      .Ret<ffi::AnyBuffer>()
      .RemainingRets()
      .Attrs();
}

template <PoolPass kPass>
Target pool_target() {
  return make_target<bind_pool, pool<kPass>>(kPoolTargets[static_cast<int>(kPass)]);
}

}  // namespace

std::vector<Target> pool_targets() {
  return {pool_target<PoolPass::kMax>(), pool_target<PoolPass::kGatherWinners>(),
          pool_target<PoolPass::kScatterWinners>(), pool_target<PoolPass::kAverage>(),
          pool_target<PoolPass::kAverageGrad>()};
}

}  // namespace gradops
