// Forward pass and input gradient as an implicit product: positions x (taps, source channels) times
// the weights. A strided input gradient has a product for each class of positions, the remainders
// modulo the stride, over that class's taps alone.
#include "ops/conv/cuda/gemm.h"
#include "ops/conv/cuda/shape.h"

namespace gradops::cuda {
namespace {

// One axis of a pass: position q of class r is result r + q * result_step.
template <class I>
struct ClassAxis {
  Divider<I> classes, positions;
  // A class has one of two numbers of taps, or none.
  Divider<I> more_taps, fewer_taps;

  ClassAxis(const Axis& axis, bool transposed)
      : classes(transposed ? min(axis.stride, axis.input) : 1),
        positions(transposed ? ceil_div(axis.input, axis.stride) : axis.output),
        more_taps(transposed
                      ? ceil_div(axis.window, axis.stride / std::gcd(axis.stride, axis.dilation))
                      : axis.window),
        fewer_taps(more_taps.divisor - 1) {}
};

template <class E, class I, int V, bool kTransposed>
struct Correlation {
  static constexpr bool kLeftAlongTerms = true, kRightAlongTerms = kTransposed;

  ConvShape<I> shape;
  ClassAxis<I> depth, height, width;
  Divider<I> row_tiles, column_tiles;
  Input<E, I> source, weights, bias;
  E* result;

  // One class along one axis: where its position q reads for its tap t, and where it writes.
  struct Class {
    const WindowAxis<I>& axis;
    I remainder;
    Span<I> taps;
    Divider<I> tap_count;

    GRADOPS_DEVICE Class(const WindowAxis<I>& axis, const ClassAxis<I>& classes, I& block)
        : axis(axis),
          remainder(kTransposed ? classes.classes.take(block) : 0),
          taps(kTransposed ? axis.taps_onto(remainder) : Span<I>{0, axis.window.divisor, 0}),
          tap_count(taps.count == classes.more_taps.divisor ? classes.more_taps
                                                            : classes.fewer_taps) {}

    GRADOPS_DEVICE I source(I q, I t) const {
      return kTransposed ? taps.first + q - t * axis.output_period.divisor : axis.position(q, t);
    }
    GRADOPS_DEVICE bool has_source(I at) const {
      return within(at, kTransposed ? axis.outputs : axis.inputs);
    }
    GRADOPS_DEVICE I tap(I t) const {
      return kTransposed ? taps.tap + t * axis.tap_period.divisor : t;
    }
    GRADOPS_DEVICE I result(I q) const {
      return kTransposed ? remainder + q * axis.stride.divisor : q;
    }
    GRADOPS_DEVICE bool has_result(I at) const { return !kTransposed || at < axis.inputs; }
  };

  struct Tile {
    const Correlation& pass;
    I first_column, first_row;
    Class w, h, d;
    I group, problem, terms;

    struct Place {
      I outer, d, h, w;  // outer: the example of a position, or the channel of a term
    };

    GRADOPS_DEVICE Tile(const Correlation& pass, I block)
        : pass(pass),
          first_column(pass.column_tiles.take(block) * kTileColumns),
          first_row(pass.row_tiles.take(block) * kTileRows),
          w(pass.shape.width, pass.width, block),
          h(pass.shape.height, pass.height, block),
          d(pass.shape.depth, pass.depth, block),
          group(pass.shape.groups.take(block)),
          problem(block),
          terms(d.taps.count * h.taps.count * w.taps.count * pass.sources().divisor) {}

    GRADOPS_DEVICE Place position(int row) const {
      I rest = first_row + row;
      const I at_w = pass.width.positions.take(rest), at_h = pass.height.positions.take(rest);
      const I at_d = pass.depth.positions.take(rest);
      return {rest, at_d, at_h, at_w};
    }

    GRADOPS_DEVICE Place tap(I term) const {
      const I channel = pass.sources().take(term);
      const I at_w = w.tap_count.take(term), at_h = h.tap_count.take(term);
      return {channel, term, at_h, at_w};
    }

    GRADOPS_DEVICE Pack<E, V> left(int row, I term) const {
      const ConvShape<I>& shape = pass.shape;
      const Place q = position(row), t = tap(term);
      if (term >= terms || q.outer >= shape.batch.divisor) return {};
      const I at_d = d.source(q.d, t.d), at_h = h.source(q.h, t.h), at_w = w.source(q.w, t.w);
      if (!(d.has_source(at_d) && h.has_source(at_h) && w.has_source(at_w))) return {};
      const I pixel = kTransposed
                          ? shape.output_pixel(q.outer, at_d, at_h, at_w) * shape.out_channels
                          : shape.input_pixel(q.outer, at_d, at_h, at_w) * shape.in_channels;
      return read<V>(pass.source.of(problem) + (pixel + group * pass.sources().divisor + t.outer));
    }

    GRADOPS_DEVICE Pack<E, V> right(int own_column, I term) const {
      const ConvShape<I>& shape = pass.shape;
      const I column = first_column + own_column, first = group * shape.group_outputs.divisor;
      if (term >= terms || column >= pass.columns()) return {};
      I offset = 0;
      if constexpr (kTransposed) {
        const Place t = tap(term);
        offset =
            shape.weight(shape.tap(d.tap(t.d), h.tap(t.h), w.tap(t.w)), column, first + t.outer);
      } else {
        offset = term * shape.out_channels + first + column;
      }
      return read<V>(pass.weights.of(problem) + offset);
    }

    template <int N>
    GRADOPS_DEVICE void put(int row, int own_column, Pack<Sum<E>, N> sums) const {
      const ConvShape<I>& shape = pass.shape;
      const Place q = position(row);
      const I at_d = d.result(q.d), at_h = h.result(q.h), at_w = w.result(q.w);
      if (first_column + own_column >= pass.columns() || q.outer >= shape.batch.divisor ||
          !(d.has_result(at_d) && h.has_result(at_h) && w.has_result(at_w))) {
        return;
      }
      const I channel = group * pass.columns() + first_column + own_column;
      if (pass.bias.data) sums += load<N>(pass.bias.of(problem) + channel);
      const I image = problem * shape.batch.divisor + q.outer;
      const I pixel = kTransposed
                          ? shape.input_pixel(image, at_d, at_h, at_w) * shape.in_channels
                          : shape.output_pixel(image, at_d, at_h, at_w) * shape.out_channels;
      store(pass.result + (pixel + channel), sums);
    }
  };

  GRADOPS_DEVICE const Divider<I>& sources() const {
    return kTransposed ? shape.group_outputs : shape.group_inputs;
  }
  GRADOPS_DEVICE I columns() const {
    return (kTransposed ? shape.group_inputs : shape.group_outputs).divisor;
  }
  GRADOPS_DEVICE Tile tile(I block) const { return Tile(*this, block); }
};

template <bool kTransposed>
void launch_correlation(const ConvCall& call, const Device& device) {
  const ConvGeometry& geometry = call.geometry;
  const ConvArrays& arrays = call.arrays;
  const auto& axes = geometry.window.axes;
  Index rows = axes[0].input, classes = 1;
  for (int i = 1; i < kAxes; ++i) {
    const ClassAxis<Index> axis(axes[i], kTransposed);
    rows *= axis.positions.divisor;
    classes *= axis.classes.divisor;
  }
  const Index row_tiles = ceil_div(rows, kTileRows);
  const Index column_tiles = ceil_div(group_results(geometry, call.pass), kTileColumns);
  const Index blocks = geometry.problems * geometry.groups * classes * row_tiles * column_tiles;
  const Demands demands{
      largest_index(geometry, 1, blocks),
      {geometry.group_inputs, geometry.group_outputs},
      {arrays.source.data, arrays.weights.data, arrays.bias.data, arrays.result.data}};
  with_element(device.element, [&]<class E>() {
    with_index_and_pack<E>(demands, [&]<class I, int V>() {
      using Pass = Correlation<E, I, V, kTransposed>;
      const Pass pass{geometry,
                      {axes[1], kTransposed},
                      {axes[2], kTransposed},
                      {axes[3], kTransposed},
                      row_tiles,
                      column_tiles,
                      arrays.source,
                      arrays.weights,
                      arrays.bias,
                      static_cast<E*>(arrays.result.data)};
      launch(device, Multiply<E, I, V, Pass>{pass}, blocks);
    });
  });
}

}  // namespace

void launch_dense(const ConvCall& call, const Device& device) {
  call.pass == ConvPass::kInputGrad ? launch_correlation<true>(call, device)
                                    : launch_correlation<false>(call, device);
}

}  // namespace gradops::cuda
