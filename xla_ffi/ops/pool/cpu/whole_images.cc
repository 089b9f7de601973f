// Average pools of few channels whose only window is the whole image.
#include <vector>

#include "ops/pool/cpu/shortcuts.h"

namespace gradops {
namespace {

// Large images are cut into parts, whose size fixes the order of the sums.
void run_in_parts(const PoolCall& call, const ImageAverage& whole, const Machine& machine,
                  const ThreadPool& pool) {
  const auto& kernels = machine.kernels<PoolKernels>();
  const Index bytes = element_bytes(machine.element), channels = whole.channels;
  const Index cells = round_up(kStreamTileBytes / (channels * bytes), machine.lanes());
  const Index parts = ceil_div(whole.cells, cells), images = call.problems * whole.images;
  const bool backward = is_backward(call.pass);
  const auto part_of = [&](Index image, Range own) {
    const Index place = take_coordinate(image, whole.images), problem = image;
    const Index in_image = (place * whole.cells + own.begin) * channels, in_sums = place * channels;
    const Index source = problem * call.source.problem_step + (backward ? in_sums : in_image);
    const Index result = problem * call.result.problem_step + (backward ? in_image : in_sums);
    return ImageAverage{advance(whole.source, source * bytes),
                        advance(whole.result, result * bytes),
                        1,
                        own.size(),
                        channels,
                        whole.divisor};
  };
  std::vector<double> sums(backward ? 0 : images * parts * channels);
  const Index workers = machine.for_moving(1.0 * images * whole.cells * channels).threads;
  parallel_for(pool, workers, images * parts, [&](Index task, Index) {
    const ImageAverage part = part_of(task / parts, piece(task % parts, cells, whole.cells));
    backward ? kernels.spread_over_images(part) : kernels.sum_image(part, &sums[task * channels]);
  });
  for (Index image = 0; image < images && !backward; ++image) {
    kernels.divide_sums(part_of(image, {0, 0}), &sums[image * parts * channels], parts);
  }
}

}  // namespace

bool averages_whole_images(const PoolCall& call, const Machine& machine) {
  if (call.pass != PoolPass::kAverage && call.pass != PoolPass::kAverageGrad) return false;
  const Window& window = call.geometry.window;
  for (int i = 1; i < kAxes; ++i) {
    const Axis& axis = window.axes[i];
    const bool covers =
        axis.window == axis.input && axis.dilation == 1 && axis.low == 0 && axis.high >= 0;
    if (axis.output != 1 || axis.input == 0 || !(covers || call.geometry.adaptive)) return false;
  }
  // With several channels, sorting the lanes out takes a few vectors of cells to repay.
  const Index channels = call.geometry.channels,
              cells = window.input_pixels() / window.output_pixels();
  return channels == 1 || (channels <= kMostImageAverageChannels && cells >= 4 * machine.lanes());
}

void run_image_average(const PoolCall& call, const Machine& machine, const ThreadPool& pool) {
  const Window& window = call.geometry.window;
  const Index images = window.output_pixels(), cells = window.input_pixels() / images;
  const Index bytes = element_bytes(machine.element);
  const Index channels = call.geometry.channels, size = cells * channels;
  const double divisor = call.divisor != 0 ? call.divisor : cells;
  if (size * bytes > 2 * kStreamTileBytes) {
    return run_in_parts(call,
                        {call.source.data, call.result.data, images, cells, channels, divisor},
                        machine, pool);
  }
  // Small images go in whole vectors of results.
  const Index fitting = ceil_div(kStreamTileBytes, size * bytes);
  const Index block = fitting < machine.lanes() ? fitting : round_up(fitting, machine.lanes());
  const Index blocks = ceil_div(images, block);
  const bool backward = is_backward(call.pass);
  const auto kernel = backward ? machine.kernels<PoolKernels>().spread_over_images
                               : machine.kernels<PoolKernels>().average_images;
  const Index workers = machine.for_moving(1.0 * call.problems * images * size).threads;
  parallel_for(pool, workers, call.problems * blocks, [&](Index task, Index) {
    const Range own = piece(take_coordinate(task, blocks), block, images);
    const Index source = task * call.source.problem_step + own.begin * (backward ? channels : size);
    const Index result = task * call.result.problem_step + own.begin * (backward ? size : channels);
    kernel({advance(call.source.data, source * bytes), advance(call.result.data, result * bytes),
            own.size(), cells, channels, divisor});
  });
}

}  // namespace gradops
