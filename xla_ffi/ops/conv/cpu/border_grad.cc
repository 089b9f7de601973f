#include "ops/conv/cpu/border_grad.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "ops/conv/cpu/dense/plan.h"
#include "ops/conv/cpu/parts.h"
#include "ops/conv/cpu/planning.h"

namespace gradops {
namespace {

// The cells from the first window to the last. Coordinates count from the first cell of x.
Range covered_cells(const Axis& axis) {
  return {-axis.low, (axis.output - 1) * axis.stride + axis.extent() - axis.low};
}

// The middle of an axis, of which the padding copies no cell.
Range uncopied_cells(const Axis& axis) {
  const Range all = covered_cells(axis);
  Range middle{0, axis.input};
  for (Range side : {Range{all.begin, min(0, all.end)}, {max(axis.input, all.begin), all.end}}) {
    for (Index at = side.begin; at < side.end; ++at) {
      const Index cell = copied_cell(axis.mode, at, axis.input);
      if (2 * cell < axis.input) {
        middle.begin = max(middle.begin, cell + 1);
      } else {
        middle.end = min(middle.end, cell);
      }
    }
  }
  return middle;
}

// A box of the padded x.
struct Strip {
  Box cells;
  std::vector<Index> targets;  // for each of its pixels in one image, where its gradient goes
};

// For each pixel of one image's strip, the pixel of that image which it copies.
std::vector<Index> copied_pixels(const Window& window, const Box& strip) {
  std::vector<Index> pixels{0};
  for (int i = 1; i < kAxes; ++i) {
    const Axis& axis = window.axes[i];
    std::vector<Index> longer;
    for (Index outer : pixels) {
      for (Index at = strip.axes[i].begin; at < strip.axes[i].end; ++at) {
        longer.push_back(outer * axis.input + copied_cell(axis.mode, at, axis.input));
      }
    }
    pixels = std::move(longer);
  }
  return pixels;
}

// The covered cells outside each axis' `inner` ones, as strips that do not overlap.
std::vector<Strip> strips_around(const Window& window, Range (*inner)(const Axis&)) {
  Box rest;
  for (int i = 0; i < kAxes; ++i) rest.axes[i] = covered_cells(window.axes[i]);
  std::vector<Strip> strips;
  for (int i = 1; i < kAxes; ++i) {
    const Range all = rest.axes[i], middle = inner(window.axes[i]);
    for (Range side : {Range{all.begin, min(middle.begin, all.end)},
                       Range{max(middle.end, all.begin), all.end}}) {
      if (side.size() <= 0) continue;
      Box cells = rest;
      cells.axes[i] = side;
      strips.push_back({cells, copied_pixels(window, cells)});
    }
    rest.axes[i] = {max(all.begin, middle.begin), min(all.end, middle.end)};
    if (rest.axes[i].size() <= 0) break;
  }
  return strips;
}

// Computes the gradient of a strip from these outputs, which `call` has as its source, and adds it
// to images of this shape in its result.
void add_strip(const ConvCall& call, const Strip& strip, const Box& outputs, Image image,
               Index image_size, const Machine& machine, const ThreadPool& pool,
               const RunPlain& run_plain) {
  const ConvGeometry& geometry = call.geometry;
  const Index bytes = element_bytes(machine.element), batch = geometry.window.axes[0].input;
  const Index images = geometry.problems * batch;
  const Index strip_size = std::ssize(strip.targets) * geometry.in_channels();
  ConvCall part = call;
  for (int i = 0; i < kAxes; ++i) {
    Axis& axis = part.geometry.window.axes[i];
    axis = part_of(axis, strip.cells.axes[i], {0, axis.window}, outputs.axes[i]);
  }
  const Scratch sums(images * strip_size * bytes, 0, 0);
  part.arrays.bias = {}, part.arrays.result = {sums.shared(), batch * strip_size};
  run_plain(part, machine);
  const Index workers = machine.for_moving(4.0 * images * strip_size).threads;
  parallel_for(pool, workers, images, [&](Index own, Index) {
    machine.kernels<DenseKernels>().add_pixels(
        advance(call.arrays.result.data, own * image_size * bytes), image,
        geometry.flags.channels_first, list_of(strip.targets),
        sums.shared() + own * strip_size * bytes);
  });
}

void add_in_place(const ConvCall& call, const Machine& machine, const ThreadPool& pool,
                  const RunPlain& run_plain) {
  const Window& window = call.geometry.window;
  const Image image = result_image(call.geometry, call.pass);
  const Index image_size = window.input_pixels() / window.axes[0].input * image.channels;
  Box outputs;
  for (int i = 0; i < kAxes; ++i) outputs.axes[i] = {0, window.axes[i].output};
  for (const Strip& strip :
       strips_around(window, [](auto& axis) { return Range{0, axis.input}; })) {
    add_strip(call, strip, outputs, image, image_size, machine, pool, run_plain);
  }
}

// Returns the pixels that the strips go to, in order, and makes their targets places in that list.
std::vector<Index> list_targets(std::vector<Strip>& strips) {
  std::vector<Index> pixels;
  for (const Strip& strip : strips) {
    pixels.insert(pixels.end(), strip.targets.begin(), strip.targets.end());
  }
  std::ranges::sort(pixels);
  pixels.erase(std::unique(pixels.begin(), pixels.end()), pixels.end());
  for (Strip& strip : strips) {
    for (Index& at : strip.targets) at = std::ranges::lower_bound(pixels, at) - pixels.begin();
  }
  return pixels;
}

// Adds up the strips in float32, and rounds the sums into the pixels of `frame`. Their targets are
// places in that list.
void store_frame(const ConvCall& call, const std::vector<Strip>& strips,
                 const std::vector<Index>& frame, const Machine& machine, const ThreadPool& pool,
                 const RunPlain& run_plain) {
  const ConvGeometry& geometry = call.geometry;
  const Window& window = geometry.window;
  const Index batch = window.axes[0].input, images = geometry.problems * batch;
  const Index channels = geometry.in_channels(), frame_size = std::ssize(frame) * channels;
  const Scratch sums(machine.bytes_of_sums(images * frame_size), 0, 0);
  std::fill_n(reinterpret_cast<float*>(sums.shared()), images * frame_size, 0.0f);
  const Index count = geometry.weight_problems * geometry.weights();
  const Scratch weights(machine.bytes_of_sums(count), 0, 0);
  widen_array(weights.shared(), call.arrays.weights.data, count, machine);

  const Machine wide{machine.isa, Element::kFloat32, machine.threads, machine.work_per_thread};
  ConvCall widened = call;
  widened.arrays.weights.data = weights.shared(), widened.arrays.result = {sums.shared()};
  for (const Strip& strip : strips) {
    Box outputs;
    for (int i = 0; i < kAxes; ++i) {
      const Axis& axis = window.axes[i];
      outputs.axes[i] = outputs_reading(axis, {0, axis.window}, strip.cells.axes[i]);
    }
    if (outputs.size() == 0) continue;
    const Operand& dy = call.arrays.source;
    const Scratch copy(machine.bytes_of_sums(cropped_dy_elements(geometry, dy, outputs)), 0, 0);
    widened.arrays.source =
        crop_dy(geometry, dy, outputs, copy.shared(), wide.element, machine, pool);
    add_strip(widened, strip, outputs, {channels, std::ssize(frame)}, frame_size, wide, pool,
              run_plain);
  }

  const Index image_bytes =
      window.input_pixels() / batch * channels * element_bytes(machine.element);
  const Index workers = machine.for_moving(2.0 * images * frame_size).threads;
  parallel_for(pool, workers, images, [&](Index own, Index) {
    machine.kernels<DenseKernels>().store_pixels(
        advance(call.arrays.result.data, own * image_bytes), result_image(geometry, call.pass),
        geometry.flags.channels_first, list_of(frame),
        sums.shared() + machine.bytes_of_sums(own * frame_size),
        of_problem(call.arrays.bias, own / batch, machine.element).data);
  });
}

// Whether Winograd's method makes the whole padded image sooner than the direct one makes its
// frame. Only a centred window will do, since any other might be causal.
bool has_thick_centred_frame(const Window& window) {
  double middle = 1;
  for (const Axis& axis : window.axes) {
    if (axis.low != axis.high || 2 * axis.low >= axis.extent()) return false;
    middle *= 1.0 * uncopied_cells(axis).size() / axis.input;
  }
  return 1 - middle > kMostDirectFrame;
}

}  // namespace

ConvCall with_zero_padding(ConvCall call) {
  for (Axis& axis : call.geometry.window.axes) axis.mode = PaddingMode::kConstant;
  return call;
}

void run_with_border(const ConvCall& call, bool by_winograd, const Machine& machine,
                     const ThreadPool& pool, const RunPlain& run_plain) {
  const Window& window = call.geometry.window;
  if (call.geometry.has_no_products()) return run_plain(with_zero_padding(call), machine);
  if (machine.sums_in_place()) {
    run_plain(with_zero_padding(call), machine);
    return add_in_place(call, machine, pool, run_plain);
  }
  // A half type is rounded once, so nothing may be added to what has been stored. The frame of
  // cells that the padding copies is made again, with its copies.
  if (by_winograd && has_thick_centred_frame(window)) {
    std::vector<Index> all(window.input_pixels() / window.axes[0].input);
    std::iota(all.begin(), all.end(), 0);
    const auto strips = strips_around(window, [](const Axis&) { return Range{}; });
    return store_frame(call, strips, all, machine, pool, run_plain);
  }
  run_plain(with_zero_padding(call), machine);
  std::vector<Strip> strips = strips_around(window, uncopied_cells);
  const std::vector<Index> frame = list_targets(strips);
  // A strip's own padding no longer shows whether the layer is causal.
  ConvCall direct = call;
  direct.geometry.flags.winograd = false;
  if (!frame.empty()) store_frame(direct, strips, frame, machine, pool, run_plain);
}

}  // namespace gradops
