#include "ops/conv/cpu/border_grad.h"

#include <vector>

#include "ops/conv/cpu/dense/plan.h"
#include "ops/conv/cpu/planning.h"

namespace gradops {
namespace {

// The padding, as boxes that do not overlap. Coordinates count from the first cell of x.
std::vector<Box> border_strips(const Window& window) {
  Box rest;
  for (int i = 0; i < kAxes; ++i) {
    const Axis& axis = window.axes[i];
    const Index end = (axis.output - 1) * axis.stride + axis.extent() - axis.low;
    rest.axes[i] = {-axis.low, end};
  }
  std::vector<Box> strips;
  for (int i = 1; i < kAxes; ++i) {
    const Range all = rest.axes[i];
    const Index input = window.axes[i].input;
    for (Range side : {Range{all.begin, min(0, all.end)}, Range{max(input, all.begin), all.end}}) {
      if (side.size() > 0) strips.emplace_back(rest).axes[i] = side;
    }
    rest.axes[i] = {max(all.begin, 0), min(all.end, input)};
    if (rest.axes[i].size() <= 0) break;
  }
  return strips;
}

// For each pixel of one image's strip, the pixel of that image which it repeats.
std::vector<Index> repeated_pixels(const Window& window, const Box& strip) {
  std::vector<Index> pixels{0};
  for (int i = 1; i < kAxes; ++i) {
    const Axis& axis = window.axes[i];
    std::vector<Index> longer;
    for (Index outer : pixels) {
      for (Index at = strip.axes[i].begin; at < strip.axes[i].end; ++at) {
        longer.push_back(outer * axis.input + repeated_cell(axis.mode, at, axis.input));
      }
    }
    pixels = std::move(longer);
  }
  return pixels;
}

}  // namespace

ConvCall with_zero_padding(ConvCall call) {
  for (Axis& axis : call.geometry.window.axes) axis.mode = PaddingMode::kConstant;
  return call;
}

void add_border_gradients(const ConvCall& call, const Machine& machine, const ThreadPool& pool,
                          const std::function<void(const ConvCall&)>& run_plain) {
  const ConvGeometry& geometry = call.geometry;
  if (geometry.has_no_products()) return;
  const Index bytes = element_bytes(machine.element), channels = geometry.in_channels();
  const Index batch = geometry.window.axes[0].input, images = geometry.problems * batch;
  const Index image_size = geometry.window.input_pixels() / batch * channels;
  for (const Box& strip : border_strips(geometry.window)) {
    // The same layer on the strip alone, with all else as its padding.
    ConvCall part = with_zero_padding(call);
    for (int i = 1; i < kAxes; ++i) {
      Axis& axis = part.geometry.window.axes[i];
      axis.low += strip.axes[i].begin, axis.high += axis.input - strip.axes[i].end;
      axis.input = strip.axes[i].size();
    }
    const Index strip_size = strip.size() / batch * channels;
    const Scratch sums(images * strip_size * bytes, 0, 0);
    const std::vector<Index> pixels = repeated_pixels(geometry.window, strip);
    part.arrays.bias = {}, part.arrays.result = {sums.shared(), batch * strip_size};
    run_plain(part);
    const Index workers = machine.for_moving(4.0 * images * strip_size).threads;
    parallel_for(pool, workers, images, [&](Index image, Index) {
      machine.kernels<DenseKernels>().add_pixels(
          advance(call.arrays.result.data, image * image_size * bytes),
          result_image(geometry, call.pass), geometry.flags.channels_first, list_of(pixels),
          sums.shared() + image * strip_size * bytes);
    });
  }
}

}  // namespace gradops
