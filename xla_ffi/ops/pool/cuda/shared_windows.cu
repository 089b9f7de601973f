// Max and average pools whose windows are large and few, as a global pool's are. Several threads of
// a block take turns at a window's cells, and then combine what they found in a fixed order.
#include <bit>
#include <cmath>

#include "ops/pool/cuda/shape.h"

namespace gradops::cuda {
namespace {

constexpr int kBlockThreads = 256, kInFlight = 4;
constexpr Index kLeastCells = 32;

template <class T, int V>
struct Maximum {
  Pack<T, V> values = broadcast<V>(T(-INFINITY));
  Pack<std::int32_t, V> codes = broadcast<V>(-1);  // until there is a cell

  // Ties go to the first cell, and a NaN to the last, in whatever order they come.
  GRADOPS_DEVICE void merge(const Maximum& other) {
    GRADOPS_UNROLL
    for (int i = 0; i < V; ++i) {
      const T value = other.values[i], own = values[i];
      const bool earlier = std::uint32_t(other.codes[i]) < std::uint32_t(codes[i]);
      const bool wins =
          value != value ? own == own || !earlier : value > own || (value == own && earlier);
      if (wins) values[i] = value, codes[i] = other.codes[i];
    }
  }
};

template <class T, int V>
struct Total {
  Pack<T, V> values;
  GRADOPS_DEVICE void merge(const Total& other) { values += other.values; }
};

// Neighbouring threads take `lanes` neighbouring results, and the next ones other parts of those.
template <class E, class I, int V, bool kMax>
struct SharedWindows {
  using T = Sum<E>;
  using Found = std::conditional_t<kMax, Maximum<T, V>, Total<T, V>>;
  static constexpr int kThreads = kBlockThreads;
  using HoldsDoubles = std::is_same<E, double>;
  struct Shared {
    // As bytes, since shared memory cannot be given initial values.
    Pack<std::uint32_t, sizeof(Found) / 4> found[kThreads];
  };

  PoolShape<I> shape;
  Input<E, I> source;
  Winners<I> winners;
  E* result;
  I items;
  // The box that holds any window's cells.
  Divider<I> box_width, box_height;
  I box_cells;
  Divider<int> lanes, parts;  // powers of two

  GRADOPS_DEVICE void operator()(Index block, Shared& shared) const {
    int group = thread_index();
    const int lane = lanes.take(group), part = parts.take(group);
    const I item = I(block) * (kThreads >> parts.shift) + group * lanes.divisor + lane;
    I rest = smaller<I>(item, items - 1);
    const I channel = shape.packs.take(rest) * V, w = shape.width.output.take(rest);
    const I h = shape.height.output.take(rest), d = shape.depth.output.take(rest);
    const I corner = shape.batch.take(rest) * shape.image_stride + channel;
    Found found = search(source.of(rest) + corner, d, h, w, item < items ? part : box_cells);

    using Bytes = std::remove_reference_t<decltype(shared.found[0])>;
    for (int half = parts.divisor / 2; half > 0; half /= 2) {
      if (half <= part && part < 2 * half) shared.found[thread_index()] = bits_as<Bytes>(found);
      barrier();
      if (part < half)
        found.merge(bits_as<Found>(shared.found[thread_index() + half * lanes.divisor]));
    }
    if (part > 0 || item >= items) return;
    if constexpr (kMax) {
      store(result + item * V, found.values);
      if (winners.data) winners.put(item * V, found.codes);
    } else {
      store(result + item * V, divided(found.values, shape.template cells<T>(d, h, w)));
    }
  }

 private:
  GRADOPS_DEVICE Found search(const E* image, I d, I h, I w, I first_cell) const {
    const Sources<I> ds = shape.template sources<false>(shape.depth, d);
    const Sources<I> hs = shape.template sources<false>(shape.height, h);
    const Sources<I> ws = shape.template sources<false>(shape.width, w);
    Maximum<T, V> maximum;
    LongSum<T, V> sum;
    GRADOPS_NO_UNROLL
    for (I first = first_cell; first < box_cells; first += kInFlight * parts.divisor) {
      Raw<E, V> cells[kInFlight] = {};
      std::int32_t codes[kInFlight];
      GRADOPS_UNROLL
      for (int turn = 0; turn < kInFlight; ++turn) {
        I i = first + turn * parts.divisor;
        const I k = box_width.take(i), j = box_height.take(i);
        codes[turn] = -1;
        if (i >= ds.count || j >= hs.count || k >= ws.count) continue;
        cells[turn] = read_raw<V>(image + (ds.offset + i * ds.offset_step + hs.offset +
                                           j * hs.offset_step + ws.offset + k * ws.offset_step));
        codes[turn] = std::int32_t(ds.code + i * ds.code_step + hs.code + j * hs.code_step +
                                   ws.code + k * ws.code_step);
      }
      Pack<T, V> terms{};
      GRADOPS_UNROLL
      for (int turn = 0; turn < kInFlight; ++turn) {
        const Pack<T, V> values = widened<E, V>(cells[turn]);
        terms += values;
        if (kMax && codes[turn] >= 0) maximum.merge({values, broadcast<V>(codes[turn])});
      }
      sum.add(terms);
    }
    if constexpr (kMax) {
      return maximum;
    } else {
      return {sum.sums()};
    }
  }
};

// The most cells that a window has along an axis.
Index box_side(const PoolGeometry& geometry, int index) {
  const Axis& axis = geometry.window.axes[index];
  if (!geometry.adaptive) return min(axis.window, ceil_div(axis.input, axis.dilation));
  return min(ceil_div(axis.input, axis.output) + (axis.input % axis.output != 0), axis.input);
}

Index box_cells(const PoolGeometry& geometry) {
  return box_side(geometry, 1) * box_side(geometry, 2) * box_side(geometry, 3);
}

// How many threads share a window. It depends on the shape alone, so the bits never vary.
Index count_parts(const PoolCall& call) {
  const PoolGeometry& geometry = call.geometry;
  const Index results = call.problems * geometry.window.output_pixels() * geometry.channels;
  if (results == 0 || box_cells(geometry) < kLeastCells) return 1;
  const Index items = ceil_div(results, 4);
  Index wanted = wanted_threads() / items, most = kBlockThreads;
  if (geometry.channels == 1) {
    // A row's cells are neighbours in memory, so neighbouring threads should take them.
    if (geometry.adaptive || geometry.window.axes[kWidth].stride >= 4) wanted = max(wanted, kWarp);
  } else {
    // Fewer lanes read less than a cache line, which only the want of blocks is worth.
    most /= items < 1024 ? 2 : 8;
  }
  return std::bit_floor(
      std::uint64_t(clamp(min(wanted, box_cells(geometry) / kInFlight), 1, most)));
}

template <bool kMax>
void launch_windows(const PoolCall& call, const Device& device) {
  const PoolGeometry& geometry = call.geometry;
  const Index parts = count_parts(call), per_block = kBlockThreads / parts;
  with_element(device.element, [&]<class E>() {
    with_pool_index_and_pack<E>(call, [&]<class I, int V>() {
      const Index items = call.problems * geometry.window.output_pixels() * geometry.channels / V;
      const SharedWindows<E, I, V, kMax> kernel{make_shape<I>(call, V),
                                                call.source,
                                                call,
                                                static_cast<E*>(call.result.data),
                                                I(items),
                                                box_side(geometry, 3),
                                                box_side(geometry, 2),
                                                I(box_cells(geometry)),
                                                geometry.channels == 1 ? 1 : per_block,
                                                parts};
      launch(device, kernel, ceil_div(items, per_block));
    });
  });
}

}  // namespace

bool shares_windows(const PoolCall& call) {
  return (call.pass == PoolPass::kMax || call.pass == PoolPass::kAverage) && count_parts(call) > 1;
}

void launch_shared_windows(const PoolCall& call, const Device& device) {
  call.pass == PoolPass::kMax ? launch_windows<true>(call, device)
                              : launch_windows<false>(call, device);
}

}  // namespace gradops::cuda
