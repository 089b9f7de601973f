#include "ops/conv/cpu/live_taps.h"

#include <cstring>

namespace gradops {

std::optional<LiveTaps> LiveTaps::of(const ConvGeometry& whole, Element element) {
  if (whole.has_no_products() || whole.window.pads_with_copies()) return {};
  LiveTaps cut;
  cut.whole_ = cut.live_ = whole, cut.bytes_ = element_bytes(element);
  for (int i = 0; i < kAxes; ++i) {
    Axis& axis = cut.live_.window.axes[i];
    const Index first = ceil_div(axis.low - (axis.output - 1) * axis.stride, axis.dilation);
    const Index last = floor_div(axis.low + axis.input - 1, axis.dilation);
    // One tap stays in any case, so that the window still makes its outputs.
    const Index before = clamp(first, 0, axis.window - 1);
    const Index after = axis.window - 1 - clamp(last, before, axis.window - 1);
    axis.window -= before + after;
    axis.low -= before * axis.dilation, axis.high -= after * axis.dilation;
    const Index begin = whole.mirrored ? after : before;
    cut.taps_.axes[i] = {begin, begin + axis.window};
  }
  constexpr double kMostLiveShare = 0.8;
  if (cut.live_.window.taps() > kMostLiveShare * whole.window.taps()) return {};
  return cut;
}

// Calls visit(byte among all weights, byte among the live ones, bytes).
template <class Visit>
void LiveTaps::for_each_run(Visit visit) const {
  const auto& axes = whole_.window.axes;
  const Index channels = whole_.group_inputs * whole_.out_channels();
  const Index windows = whole_.weight_problems * (whole_.flags.filters_first ? channels : 1);
  const Index tap_bytes = bytes_ * (whole_.flags.filters_first ? 1 : channels);
  const Index run_bytes = taps_.axes[kWidth].size() * tap_bytes;
  for (Index window = 0, done = 0; window < windows; ++window) {
    for (Index d = taps_.axes[1].begin; d < taps_.axes[1].end; ++d) {
      for (Index h = taps_.axes[2].begin; h < taps_.axes[2].end; ++h, done += run_bytes) {
        const Index row = (window * axes[1].window + d) * axes[2].window + h;
        visit((row * axes[kWidth].window + taps_.axes[kWidth].begin) * tap_bytes, done, run_bytes);
      }
    }
  }
}

void LiveTaps::select(const void* weights, void* live) const {
  for_each_run([&](Index in_whole, Index in_live, Index bytes) {
    std::memcpy(advance(live, in_live), advance(weights, in_whole), bytes);
  });
}

void LiveTaps::spread(const void* live, void* gradients) const {
  std::memset(gradients, 0, whole_.weight_problems * whole_.weights() * bytes_);
  for_each_run([&](Index in_whole, Index in_live, Index bytes) {
    std::memcpy(advance(gradients, in_whole), advance(live, in_live), bytes);
  });
}

}  // namespace gradops
