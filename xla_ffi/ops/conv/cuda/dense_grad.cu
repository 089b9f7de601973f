// The weight gradient as an implicit product: (taps, input channels) x pixels times dy, with the
// pixels split into slices.
#include "ops/conv/cuda/gemm.h"
#include "ops/conv/cuda/shape.h"

namespace gradops::cuda {
namespace {

template <class E, class I, int V>
struct WeightGrad {
  static constexpr bool kLeftAlongTerms = false, kRightAlongTerms = false;

  ConvShape<I> shape;
  Divider<I> row_tiles, column_tiles, slices;
  I rows, pixels, slice_pixels;
  Input<E, I> x, dy;
  SliceOutput<E, I> dw;

  struct Tile {
    const WeightGrad& pass;
    I first_column, first_row, group, slice, problem, terms;

    GRADOPS_DEVICE Tile(const WeightGrad& pass, I block)
        : pass(pass),
          first_column(pass.column_tiles.take(block) * kTileColumns),
          first_row(pass.row_tiles.take(block) * kTileRows),
          group(pass.shape.groups.take(block)),
          slice(pass.slices.take(block)),
          problem(block),
          terms(smaller(pass.slice_pixels, pass.pixels - slice * pass.slice_pixels)) {}

    GRADOPS_DEVICE Pack<E, V> left(int row, I term) const {
      const ConvShape<I>& shape = pass.shape;
      I tap = first_row + row, n = slice * pass.slice_pixels + term;
      if (term >= terms || tap >= pass.rows) return {};
      const I channel = group * shape.group_inputs.divisor + shape.group_inputs.take(tap);
      const auto position = [&](const WindowAxis<I>& axis) {
        return axis.position(axis.output.take(n), axis.window.take(tap));
      };
      const I w = position(shape.width), h = position(shape.height), d = position(shape.depth);
      if (!(within(d, shape.depth.inputs) && within(h, shape.height.inputs) &&
            within(w, shape.width.inputs))) {
        return {};
      }
      return read<V>(pass.x.of(problem) +
                     (shape.input_pixel(n, d, h, w) * shape.in_channels + channel));
    }

    GRADOPS_DEVICE Pack<E, V> right(int column, I term) const {
      if (term >= terms || !has_column(column)) return {};
      return read<V>(pass.dy.of(problem) + offset(slice * pass.slice_pixels + term, column));
    }

    template <int N>
    GRADOPS_DEVICE void put(int row, int column, const Pack<Sum<E>, N>& sums) const {
      if (first_row + row >= pass.rows || !has_column(column)) return;
      pass.dw.put(problem, slice, offset(first_row + row, column), sums);
    }

    GRADOPS_DEVICE bool has_column(int column) const {
      return first_column + column < pass.shape.group_outputs.divisor;
    }
    // In dy or dw, whose rows both hold all output channels.
    GRADOPS_DEVICE I offset(I row, int column) const {
      return row * pass.shape.out_channels + group * pass.shape.group_outputs.divisor +
             first_column + column;
    }
  };

  GRADOPS_DEVICE Tile tile(I block) const { return Tile(*this, block); }
};

}  // namespace

void launch_dense_grad(const WeightGradCall& call, Index slices, const Device& device) {
  const ConvGeometry& geometry = call.geometry;
  const WeightGradArrays& arrays = call.arrays;
  const Index rows = geometry.window.taps() * geometry.group_inputs,
              pixels = geometry.window.output_pixels();
  const Index row_tiles = ceil_div(rows, kTileRows);
  const Index column_tiles = ceil_div(geometry.group_outputs, kTileColumns);
  const Index blocks = geometry.problems * slices * geometry.groups * row_tiles * column_tiles;
  const Demands demands{largest_index(geometry, slices, blocks),
                        {geometry.group_inputs, geometry.group_outputs},
                        {arrays.x.data, arrays.dy.data, arrays.dw.data, device.workspace}};
  with_element(device.element, [&]<class E>() {
    with_index_and_pack<E>(demands, [&]<class I, int V>() {
      using Pass = WeightGrad<E, I, V>;
      const Pass pass{geometry,
                      row_tiles,
                      column_tiles,
                      slices,
                      I(rows),
                      I(pixels),
                      I(ceil_div(pixels, slices)),
                      arrays.x,
                      arrays.dy,
                      {arrays.dw.data, device, slices, geometry.weights()}};
      launch(device, Multiply<E, I, V, Pass>{pass}, blocks);
    });
  });
}

}  // namespace gradops::cuda
