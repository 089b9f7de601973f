// im2col in both layouts: a thread copies one pack. col2im is a sum in pool.cu.
#include "cuda/indexing.h"
#include "cuda/launch.h"
#include "cuda/pack.h"
#include "ops/pool/cuda/plan.h"

namespace gradops::cuda {
namespace {

// Channels-first, each channel of each image counts as an image of one channel.
template <class B, class I, int V>
struct Im2col {
  WindowAxes<I> axes;
  Divider<I> packs;
  bool taps_outermost;
  Input<B, I> x;
  B* cols;

  GRADOPS_DEVICE void operator()(const I item) const {
    I rest = item, d = -axes.depth.low, h = -axes.height.low, w = -axes.width.low;
    const I channel = packs.take(rest) * V;
    const auto add_taps = [&] {
      w += axes.width.window.take(rest) * axes.width.dilation.divisor;
      h += axes.height.window.take(rest) * axes.height.dilation.divisor;
      d += axes.depth.window.take(rest) * axes.depth.dilation.divisor;
    };
    if (!taps_outermost) add_taps();
    w += axes.width.output.take(rest) * axes.width.stride.divisor;
    h += axes.height.output.take(rest) * axes.height.stride.divisor;
    d += axes.depth.output.take(rest) * axes.depth.stride.divisor;
    if (taps_outermost) add_taps();
    const I n = axes.batch.take(rest);
    Pack<B, V> copied{};
    if (within(d, axes.depth.inputs) && within(h, axes.height.inputs) &&
        within(w, axes.width.inputs)) {
      copied = read<V>(x.of(rest) + (axes.input_pixel(n, d, h, w) * packs.divisor * V + channel));
    }
    write(cols + item * V, copied);
  }
};

}  // namespace

void launch_im2col(const PoolCall& call, const Device& device) {
  Window window = call.geometry.window;
  const Index channels = call.channels_first ? 1 : call.geometry.channels;
  if (call.channels_first) window.axes[0].input = window.axes[0].output *= call.geometry.channels;
  const Index results = call.problems * window.output_pixels() * window.taps() * channels;
  const Demands demands{
      std::max({1.0 * results, 1.0 * call.problems * window.input_pixels() * channels,
                window_reach(window)}),
      {channels},
      {call.source.data, call.result.data}};
  with_element_bits(device.element, [&]<class B>() {
    with_index_and_pack<B>(demands, [&]<class I, int V>() {
      const Im2col<B, I, V> work{window, channels / V, call.channels_first, call.source,
                                 static_cast<B*>(call.result.data)};
      launch_each<I>(device, work, results / V);
    });
  });
}

}  // namespace gradops::cuda
