// Weight gradient of depthwise and narrowly grouped layers. A thread sums a run of taps for one
// pack of channels over one slice. The threads for a slice's other taps are its neighbours, so one
// pass over memory serves all taps.
#include "ops/conv/cuda/sliding.h"

namespace gradops::cuda {
namespace {

// A slice is made of stretches of at most this many outputs along the width.
constexpr Index kStretch = 63;

template <class E, class I, int V, int kTaps>
struct DepthwiseGrad {
  using Sums = Pack<Sum<E>, V>;
  using HoldsDoubles = std::is_same<E, double>;

  ConvShape<I> shape;
  // Taps tap_period apart form a class, which is cut into runs.
  Divider<I> packs, tap_classes, runs, slices;
  // A stretch's outputs are output_period apart, so `offsets` stretches start next to each other.
  Divider<I> offsets, stretch_sets;
  I stretch, stretches, slice_stretches, input_step;
  Input<E, I> x, dy;
  SliceOutput<E, I> dw;

  GRADOPS_DEVICE void operator()(I item) const {
    const WindowAxis<I>&depth = shape.depth, &height = shape.height, &width = shape.width;
    const I period = width.tap_period.divisor, spacing = width.output_period.divisor;
    const I channel = packs.take(item) * V,
            within_group = V > 1 ? 0 : shape.group_inputs.take(item);
    const I tap_class = tap_classes.take(item),
            tap_w = tap_class + runs.take(item) * kTaps * period;
    const I tap_h = height.window.take(item), tap_d = depth.window.take(item);
    const I slice = slices.take(item), problem = item;
    if (tap_w >= width.window.divisor) return;
    const I x_channel =
        V > 1 ? channel
              : shape.group_outputs.floor(channel) * shape.group_inputs.divisor + within_group;

    Sums sums[kTaps] = {};
    const I end = smaller((slice + 1) * slice_stretches, stretches);
    for (I index = slice * slice_stretches; index < end; ++index) {
      I n = index;
      const I offset = offsets.take(n), w = stretch_sets.take(n) * stretch * spacing + offset;
      const I h = height.output.take(n), d = depth.output.take(n);
      const I x_d = depth.position(d, tap_d), x_h = height.position(h, tap_h);
      if (!(within(x_d, depth.inputs) && within(x_h, height.inputs) && w < width.outputs)) continue;
      const RowReader<E, I, V> reader{
          x.of(problem) + (shape.input_pixel(n, x_d, x_h, 0) * shape.in_channels + x_channel),
          shape.in_channels, width.inputs, width.position(w, tap_w), input_step};
      const E* const row =
          dy.of(problem) + (shape.output_pixel(n, d, h, w) * shape.out_channels + channel);
      const I count = smaller(stretch, width.output_period.ceil(width.outputs - w));
      slide<kTaps>(reader, count, [&](auto window, I i) {
        const Sums gradient = load<V>(row + i * spacing * shape.out_channels);
        GRADOPS_UNROLL
        for (int t = 0; t < kTaps; ++t) add_product(sums[t], window(t), gradient);
      });
    }

    GRADOPS_UNROLL
    for (int t = 0; t < kTaps; ++t) {
      if (tap_w + t * period >= width.window.divisor) break;
      dw.put(problem, slice,
             shape.weight(shape.tap(tap_d, tap_h, tap_w + t * period), within_group, channel),
             sums[t]);
    }
  }
};

template <int kTaps>
void launch_runs(const WeightGradCall& call, Index class_taps, Index slices, const Device& device) {
  const ConvGeometry& geometry = call.geometry;
  const WeightGradArrays& arrays = call.arrays;
  const Axis& width = geometry.window.axes[kWidth];
  const Index common = std::gcd(width.stride, width.dilation), spacing = width.dilation / common;
  const Index tap_classes = min(width.stride / common, width.window),
              runs = ceil_div(class_taps, kTaps);
  const Index offsets = min(spacing, width.output);
  const Index stretch = even_piece(ceil_div(width.output, spacing), kStretch);
  const Index stretch_sets = ceil_div(width.output, stretch * spacing);
  const Index stretches = geometry.window.output_pixels() / width.output * stretch_sets * offsets;
  const Index items =
      geometry.problems * slices * (geometry.weights() / width.window) * runs * tap_classes;
  const Demands demands{largest_index(geometry, slices, max(items, stretches + slices)),
                        {packable_channels(geometry)},
                        {arrays.x.data, arrays.dy.data, arrays.dw.data, device.workspace}};
  with_element(device.element, [&]<class E>() {
    with_index_and_pack<E, kSlidingPack>(demands, [&]<class I, int V>() {
      const DepthwiseGrad<E, I, V, kTaps> work{
          geometry,
          geometry.out_channels() / V,
          tap_classes,
          runs,
          slices,
          offsets,
          stretch_sets,
          I(stretch),
          I(stretches),
          I(ceil_div(stretches, slices)),
          I(common_step(width)),
          arrays.x,
          arrays.dy,
          {arrays.dw.data, device, slices, geometry.weights()}};
      launch_each<I>(device, work, items / V);
    });
  });
}

}  // namespace

void launch_depthwise_grad(const WeightGradCall& call, Index slices, const Device& device) {
  const Axis& width = call.geometry.window.axes[kWidth];
  const Index class_taps =
      ceil_div(width.window, width.stride / std::gcd(width.stride, width.dilation));
  (class_taps <= kShortRun ? launch_runs<kShortRun> : launch_runs<kLongRun>)(call, class_taps,
                                                                             slices, device);
}

}  // namespace gradops::cuda
