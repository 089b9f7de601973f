// Checks calls of the sliding and adaptive pools, and of unpooling.
#include <cmath>
#include <limits>

#include "common/targets.h"

namespace gradops::parse {
namespace {

constexpr Index kMostCodes = std::numeric_limits<std::int32_t>::max();

enum class Windows { kSliding, kAdaptive };

PoolCall checked_pool(const Call& call, PoolPass pass, Windows windows) {
  const Buffer &source = call.operands[0], &result = call.results[0];
  const bool backward = is_backward(pass);
  const Shape x = (backward ? result : source).shape, y = (backward ? source : result).shape;
  const PoolGeometry geometry = windows == Windows::kAdaptive
                                    ? adaptive_geometry(x, y)
                                    : pool_geometry(x, y, call.window_attributes());
  call.check_operand(backward ? "dy" : "x", source);
  return {pass, geometry, result.problems(), source.operand(), result.result()};
}

void add_winners(PoolCall& pool_call, const Buffer& winners, const Buffer& y) {
  const PoolGeometry& geometry = pool_call.geometry;
  const Window& window = geometry.window;
  const Index codes =
      geometry.adaptive ? window.inputs() / max(window.axes[0].input, 1) : window.taps();
  require(codes <= kMostCodes, "winners can tell at most 2**31 - 1 places apart, not ", codes);
  // The largest byte stands for a window without a winner.
  const bool in_bytes = !geometry.adaptive && codes <= 255;
  check_companion("winners", winners, in_bytes ? DType::kUInt8 : DType::kInt32, y,
                  pool_call.problems);
  require(pool_call.pass != PoolPass::kMax || winners.problems() == y.problems(),
          "winners has shape ", winners.shape, "; as a result it must have y's, ", y.shape);
  pool_call.winners = winners.result();
  pool_call.winner_bytes = in_bytes ? 1 : 4;
}

template <PoolPass kPass, Windows kWindows = Windows::kSliding>
Operation pool(const Call& call) {
  constexpr bool kReadsWinners =
      kPass == PoolPass::kGatherWinners || kPass == PoolPass::kScatterWinners;
  call.check_counts({1 + kReadsWinners, 1 + kReadsWinners}, {1, kPass == PoolPass::kMax ? 2 : 1});
  PoolCall pool_call = checked_pool(call, kPass, kWindows);
  const Buffer& y = is_backward(kPass) ? call.operands[0] : call.results[0];
  if (kReadsWinners) {
    add_winners(pool_call, call.operands[1], y);
  } else if (call.results.size() == 2) {
    add_winners(pool_call, call.results[1], y);
  } else if (kPass != PoolPass::kMax && kWindows == Windows::kSliding) {
    pool_call.count_padding = call.flag("count_include_pad");
    pool_call.divisor = call.real("divisor");
    require(std::isfinite(pool_call.divisor), "divisor is ", pool_call.divisor,
            "; it must be finite");
  }
  return pool_call;
}

Operation unpooling(const Call& call, bool backward) {
  call.check_counts({2, 2});
  const Buffer &source = call.operands[0], &indices = call.operands[1], &result = call.results[0];
  const Buffer &pooled = backward ? result : source, &spread = backward ? source : result;
  check_shape("y", pooled.shape, 4, 4);
  check_shape("the unpooled array", spread.shape, 4, 4);
  require(pooled.shape[1] == spread.shape[1] && pooled.channels() == spread.channels(),
          "y has shape ", pooled.shape, " and the unpooled array has shape ", spread.shape,
          "; their batch sizes or channels differ");
  call.check_operand(backward ? "dy" : "y", source);
  check_companion("indices", indices, DType::kInt32, pooled, result.problems());
  return UnpoolCall{backward,         result.problems(), pooled.shape[1],
                    pooled.shape[2],  spread.shape[2],   pooled.channels(),
                    source.operand(), indices.operand(), result.result()};
}

}  // namespace

Operation max_pool(const Call& call) { return pool<PoolPass::kMax>(call); }

Operation max_pool_gather(const Call& call) { return pool<PoolPass::kGatherWinners>(call); }

Operation max_pool_scatter(const Call& call) { return pool<PoolPass::kScatterWinners>(call); }

Operation avg_pool(const Call& call) { return pool<PoolPass::kAverage>(call); }

Operation avg_pool_grad(const Call& call) { return pool<PoolPass::kAverageGrad>(call); }

Operation adaptive_max_pool(const Call& call) {
  return pool<PoolPass::kMax, Windows::kAdaptive>(call);
}

Operation adaptive_avg_pool(const Call& call) {
  return pool<PoolPass::kAverage, Windows::kAdaptive>(call);
}

Operation adaptive_avg_pool_grad(const Call& call) {
  return pool<PoolPass::kAverageGrad, Windows::kAdaptive>(call);
}

Operation unpool(const Call& call) { return unpooling(call, false); }

Operation unpool_grad(const Call& call) { return unpooling(call, true); }

}  // namespace gradops::parse
