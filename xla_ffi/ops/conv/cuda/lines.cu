// The forms in which the kernel for 1-D depthwise layers is compiled, and how a layer is cut into
// blocks. There is one for short windows, which memory limits, and one for long ones.
#include "ops/conv/cuda/depthwise_line.h"

namespace gradops::cuda {
namespace {

constexpr int kShort = 4, kLong = 32;
constexpr Index kLongestLine = 1 << 30;
// A thread of a large forward pass takes this many runs, over which it spreads its set-up.
constexpr Index kMostRounds = 8;

bool is_line(const ConvGeometry& geometry) {
  const Axis* const axes = geometry.window.axes;
  const Axis& axis = axes[kWidth];
  for (int i = 1; i < kWidth; ++i) {
    if (axes[i].input != 1 || axes[i].output != 1 || axes[i].window != 1 || axes[i].low != 0)
      return false;
  }
  return is_plain_depthwise(geometry) && 2 <= axis.window && axis.window <= kLong &&
         axis.stride == 1 && axis.dilation == 1 && 0 < min(axis.input, axis.output) &&
         axis.input <= kLongestLine && 0 <= min(axis.low, axis.high) &&
         max(axis.low, axis.high) < axis.window &&
         (geometry.flags.channels_first || !geometry.flags.filters_first);
}

// Calls visit.operator()<element type, line>(teams). Only speed depends on `aligned`.
template <class Visit>
void with_line(const ConvGeometry& geometry, Element element, bool aligned, Visit visit) {
  const bool is_short = geometry.window.taps() <= kShort;
  with_element(element, [&]<class E>() {
    if constexpr (!std::is_same_v<E, double>) {
      const auto run = [&]<class L>(L) {
        const Index most_lanes = L::kChannelsFirst ? 1 : kMostLanes;
        visit.template operator()<E, L>(Teams(geometry.groups / L::kChannels, most_lanes));
      };
      constexpr int kPack = 16 / sizeof(E);
      if (geometry.flags.channels_first) {
        is_short ? run(Line<kShort, kPack, kPack, true>{}) : run(Line<kLong, 2 * kPack, 4, true>{});
      } else if (is_short && aligned && geometry.groups % 4 == 0) {
        run(Line<kShort, 8, 4, false>{});
      } else {
        run(Line<kLong, 12, 1, false>{});
      }
    }
  });
}

}  // namespace

bool has_line(const ConvGeometry& geometry, Element element) {
  return element != Element::kFloat64 && is_line(geometry);
}

void launch_line(const ConvCall& call, const Device& device) {
  const ConvGeometry& geometry = call.geometry;
  const ConvArrays& arrays = call.arrays;
  const bool mirrored = call.pass == ConvPass::kInputGrad;
  const bool aligned =
      are_aligned({arrays.source.data, arrays.weights.data, arrays.bias.data, arrays.result.data});
  with_line(geometry, device.element, aligned, [&]<class E, class L>(const Teams& teams) {
    using Kernel = DepthwiseLine<E, L, false>;
    const Index runs = geometry.window.axes[0].input * Kernel::count_runs(geometry, mirrored);
    const Index slices = max(teams.count_slices(runs, geometry.problems),
                             ceil_div(runs, kMostRounds * teams.members));
    const LineArrays own{arrays.source, arrays.weights, arrays.bias, {}, arrays.result};
    launch(device, Kernel(geometry, mirrored, own, teams, slices, {}),
           geometry.problems * slices * teams.lane_sets());
  });
}

Index line_slices(const BackwardCall& call, Element element) {
  const ConvGeometry& geometry = call.geometry;
  Index slices = 1;
  with_line(geometry, element, is_aligned(call), [&]<class E, class L>(const Teams& teams) {
    const Index runs = DepthwiseLine<E, L, true>::count_runs(geometry, true);
    slices = teams.count_slices(geometry.window.axes[0].input * runs, geometry.problems);
  });
  return slices;
}

void launch_line(const BackwardCall& call, Index slices, const Device& device) {
  const ConvGeometry& geometry = call.geometry;
  with_line(geometry, device.element, is_aligned(call), [&]<class E, class L>(const Teams& teams) {
    const LineArrays own{call.arrays.dy, call.weights, {}, call.arrays.x, call.dx};
    launch(device,
           DepthwiseLine<E, L, true>(geometry, true, own, teams, slices, {call, slices, device}),
           geometry.problems * slices * teams.lane_sets());
  });
}

}  // namespace gradops::cuda
