// Padding, and the sum over the border that it adds.
#include "cuda/indexing.h"
#include "cuda/launch.h"
#include "cuda/pack.h"
#include "cuda/warp.h"
#include "ops/pad/cuda/plan.h"

namespace gradops::cuda {
namespace {

template <class I>
struct PadAxes {
  int rank;
  Divider<I> output[kMostAxes];
  I input[kMostAxes], low[kMostAxes];

  PadAxes(const PadGeometry& geometry) : rank(geometry.rank), input{}, low{} {
    for (int i = 0; i < rank; ++i) {
      output[i] = geometry.output[i];
      input[i] = static_cast<I>(geometry.input[i]);
      low[i] = static_cast<I>(geometry.low[i]);
    }
  }

  // Whether a padded element comes from the input, and from where. Leaves its problem in `flat`.
  GRADOPS_DEVICE bool find(I& flat, I& source) const {
    // Unsigned, as the offset of a border element may wrap round.
    std::make_unsigned_t<I> offset = 0, step = 1;
    bool inside = true;
    for (int i = rank - 1; i >= 0; step *= input[i--]) {
      const I at = output[i].take(flat) - low[i];
      inside &= within(at, input[i]);
      offset += at * step;
    }
    source = static_cast<I>(offset);
    return inside;
  }
};

double largest_offset(const PadGeometry& geometry, Index problems) {
  double inputs = 1;
  for (int i = 0; i < geometry.rank; ++i) inputs *= max(geometry.input[i], 1);
  return problems * (inputs + geometry.outputs);
}

// The longest pack that never straddles the border or the end of a row.
Index common_run(const PadGeometry& geometry) {
  const int last = geometry.rank - 1;
  return std::gcd(std::gcd(geometry.input[last], geometry.output[last]), geometry.low[last]);
}

template <class B, class I, int V>
struct Pad {
  PadAxes<I> axes;
  Input<B, I> x, value;
  B* y;

  GRADOPS_DEVICE void operator()(I item) const {
    I problem = item * V, source;
    const bool inside = axes.find(problem, source);
    write(y + item * V,
          inside ? read<V>(x.of(problem) + source) : broadcast<V>(read<1>(value.of(problem))[0]));
  }
};

template <class E, class I, int V>
struct SumBorder {
  using T = Sum<E>;
  static constexpr int kThreads = 256;
  struct Shared {
    T of_warp[kThreads / kWarp];
  };

  PadAxes<I> axes;
  Divider<I> slices;
  I packs, slice_packs;
  Input<E, I> dy;
  SliceOutput<E, I> result;

  GRADOPS_DEVICE void operator()(Index block, Shared& shared) const {
    const int thread = thread_index();
    I problem = static_cast<I>(block);
    const I slice = slices.take(problem), end = smaller((slice + 1) * slice_packs, packs);
    T sum = 0;
    for (I pack = slice * slice_packs + thread; pack < end; pack += kThreads) {
      I flat = pack * V, source;
      if (axes.find(flat, source)) continue;
      const Pack<T, V> values = load<V>(dy.of(problem) + pack * V);
      GRADOPS_UNROLL
      for (int i = 0; i < V; ++i) sum += values[i];
    }
    sum = across_warp(sum, [](T a, T b) { return a + b; });
    if (thread % kWarp == 0) shared.of_warp[thread / kWarp] = sum;
    barrier();
    if (thread > 0) return;
    for (int warp = 1; warp < kThreads / kWarp; ++warp) sum += shared.of_warp[warp];
    result.put(problem, slice, 0, Pack<T, 1>{sum});
  }
};

}  // namespace

void launch_pad(const PadCall& call, const Device& device) {
  const PadGeometry& geometry = call.geometry;
  const Demands demands{
      largest_offset(geometry, call.problems), {common_run(geometry)}, {call.x.data, call.y.data}};
  with_element_bits(device.element, [&]<class B>() {
    with_index_and_pack<B>(demands, [&]<class I, int V>() {
      const Pad<B, I, V> work{geometry, call.x, call.value, static_cast<B*>(call.y.data)};
      launch_each<I>(device, work, call.problems * geometry.outputs / V);
    });
  });
}

void launch_border_sum(const BorderSumCall& call, Index slices, const Device& device) {
  const PadGeometry& geometry = call.geometry;
  const Demands demands{
      largest_offset(geometry, call.problems), {common_run(geometry)}, {call.dy.data}};
  with_element(device.element, [&]<class E>() {
    with_index_and_pack<E>(demands, [&]<class I, int V>() {
      const Index packs = geometry.outputs / V;
      const SumBorder<E, I, V> kernel{geometry, slices,
                                      I(packs), I(ceil_div(packs, slices)),
                                      call.dy,  {call.result, device, slices, 1}};
      launch(device, kernel, call.problems * slices);
    });
  });
}

}  // namespace gradops::cuda
