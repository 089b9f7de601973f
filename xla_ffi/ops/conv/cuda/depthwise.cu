// Forward pass and input gradient of depthwise and narrowly grouped layers. A thread makes a strip
// of results for one pack of channels, and loads one pixel and one weight for each tap.
#include "ops/conv/cuda/sliding.h"

namespace gradops::cuda {
namespace {

constexpr int kStrip = 4;

template <class E, class I, int V, bool kTransposed>
struct Depthwise {
  using Sums = Pack<Sum<E>, V>;
  using HoldsDoubles = std::is_same<E, double>;

  ConvShape<I> shape;
  // A strip's results are `spacing` apart, so strips interleave: `offsets` start next to each
  // other.
  Divider<I> packs, offsets, strip_sets;
  I spacing, source_step;
  Input<E, I> source, weights, bias;
  E* result;

  GRADOPS_DEVICE void operator()(I item) const {
    const WindowAxis<I>&depth = shape.depth, &height = shape.height, &width = shape.width;
    const I channel = packs.take(item) * V, offset = offsets.take(item);
    const I w = strip_sets.take(item) * kStrip * spacing + offset;
    const I h = (kTransposed ? height.input : height.output).take(item);
    const I d = (kTransposed ? depth.input : depth.output).take(item), image = item;
    const I n = shape.batch.take(item), problem = item;
    const I results = kTransposed ? width.inputs : width.outputs;
    if (w >= results) return;

    Sums sums[kStrip];
    sums[0] = bias.data ? load<V>(bias.of(problem) + channel) : Sums{};
    GRADOPS_UNROLL
    for (int i = 1; i < kStrip; ++i) sums[i] = sums[0];

    I group = channel;
    const I member =
        V > 1 ? 0 : (kTransposed ? shape.group_inputs : shape.group_outputs).take(group);
    const I sources = V > 1 ? 1 : (kTransposed ? shape.group_outputs : shape.group_inputs).divisor;
    const Span<I> ds = kTransposed ? depth.read_by(d) : depth.reads(d);
    const Span<I> hs = kTransposed ? height.read_by(h) : height.reads(h);
    const Span<I> ws = kTransposed ? width.taps_onto(w) : Span<I>{};
    for (I i = 0; i < ds.count; ++i) {
      for (I j = 0; j < hs.count; ++j) {
        const I row =
            kTransposed
                ? shape.output_pixel(n, source_at(depth, ds, i), source_at(height, hs, j), 0) *
                      shape.out_channels
                : shape.input_pixel(n, source_at(depth, ds, i), source_at(height, hs, j), 0) *
                      shape.in_channels;
        const I tap = shape.tap(tap_at(depth, ds, i), tap_at(height, hs, j), 0);
        for (I within_group = 0; within_group < sources; ++within_group) {
          const I own = group * sources + within_group;
          const I weight = kTransposed ? shape.weight(tap, member, own)
                                       : shape.weight(tap, within_group, channel);
          add_row(sums, source.of(problem) + (row + own), weights.of(problem) + weight, w, ws);
        }
      }
    }

    const I channels = kTransposed ? shape.in_channels : shape.out_channels;
    const I row =
        kTransposed ? shape.input_pixel(image, d, h, 0) : shape.output_pixel(image, d, h, 0);
    GRADOPS_UNROLL
    for (int i = 0; i < kStrip; ++i) {
      if (w + i * spacing < results)
        store(result + ((row + w + i * spacing) * channels + channel), sums[i]);
    }
  }

  GRADOPS_DEVICE static I source_at(const WindowAxis<I>& axis, Span<I> span, I i) {
    return span.first + i * (kTransposed ? -axis.output_period.divisor : axis.dilation.divisor);
  }
  GRADOPS_DEVICE static I tap_at(const WindowAxis<I>& axis, Span<I> span, I i) {
    return span.tap + i * (kTransposed ? axis.tap_period.divisor : 1);
  }

  GRADOPS_DEVICE void add_row(Sums (&sums)[kStrip], const E* row, const E* row_weights, I w,
                              Span<I> onto) const {
    const WindowAxis<I>& width = shape.width;
    const I period = width.tap_period.divisor;
    const auto add_taps = [&](RowReader<E, I, V> reader, I first_tap, I tap_step, I count) {
      slide<kStrip>(reader, count, [&](auto window, I i) {
        const Sums weight = load<V>(row_weights + shape.weight(first_tap + i * tap_step, 0, 0));
        GRADOPS_UNROLL
        for (int r = 0; r < kStrip; ++r) add_product(sums[r], window(r), weight);
      });
    };
    if constexpr (kTransposed) {
      if (onto.count == 0) return;
      // The last tap reads the first output.
      const I last = onto.count - 1;
      add_taps({row, shape.out_channels, width.outputs, source_at(width, onto, last), source_step},
               tap_at(width, onto, last), -period, onto.count);
    } else {
      for (I tap = 0; tap < smaller(period, width.window.divisor); ++tap) {
        add_taps({row, shape.in_channels, width.inputs, width.position(w, tap), source_step}, tap,
                 period, width.tap_period.ceil(width.window.divisor - tap));
      }
    }
  }
};

template <bool kTransposed>
void launch_pass(const ConvCall& call, const Device& device) {
  const ConvGeometry& geometry = call.geometry;
  const ConvArrays& arrays = call.arrays;
  const Axis& width = geometry.window.axes[kWidth];
  const Index input_step = common_step(width);
  const Index output_step = width.dilation / std::gcd(width.stride, width.dilation);
  const Index spacing = kTransposed ? input_step : output_step;
  const Index results = kTransposed ? width.input : width.output;
  const Index offsets = min(spacing, results), strip_sets = ceil_div(results, kStrip * spacing);
  const Index rows =
      (kTransposed ? geometry.window.input_pixels() : geometry.window.output_pixels()) / results;
  const Index strips = geometry.problems * rows * strip_sets * offsets;
  const Index channels = geometry.groups * group_results(geometry, call.pass);
  const Demands demands{
      largest_index(geometry, 1, 1.0 * strips * channels),
      {packable_channels(geometry)},
      {arrays.source.data, arrays.weights.data, arrays.bias.data, arrays.result.data}};
  with_element(device.element, [&]<class E>() {
    with_index_and_pack<E, kSlidingPack>(demands, [&]<class I, int V>() {
      const Depthwise<E, I, V, kTransposed> work{
          geometry,      channels / V,
          offsets,       strip_sets,
          I(spacing),    I(kTransposed ? output_step : input_step),
          arrays.source, arrays.weights,
          arrays.bias,   static_cast<E*>(arrays.result.data)};
      launch_each<I>(device, work, strips * (channels / V));
    });
  });
}

}  // namespace

void launch_depthwise(const ConvCall& call, const Device& device) {
  call.pass == ConvPass::kInputGrad ? launch_pass<true>(call, device)
                                    : launch_pass<false>(call, device);
}

}  // namespace gradops::cuda
