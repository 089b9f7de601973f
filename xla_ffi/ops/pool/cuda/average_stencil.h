// An average pool, or with a transposed stencil its gradient, as an operation of
// cuda/stencil_kernel.h.
#pragma once

#include <cmath>

#include "cuda/stencil_kernel.h"
#include "ops/pool/call.h"

namespace gradops::cuda {

// Divides by multiplying with the reciprocal, and then corrects that by the remainder. This rounds
// as a division does, so that the average of equal numbers is that number.
struct Divisor {
  float value, reciprocal;

  template <int V>
  GRADOPS_DEVICE Pack<float, V> divide(Pack<float, V> sums) const {
    GRADOPS_UNROLL
    for (int i = 0; i < V; ++i) {
      const float rough = sums[i] * reciprocal, remainder = fmaf(-value, rough, sums[i]);
      // An infinity leaves no remainder but NaN.
      sums[i] = remainder == remainder ? fmaf(remainder, reciprocal, rough) : rough;
    }
    return sums;
  }
};

template <class E, class S>
struct AverageStencil {
  static constexpr int V = S::kPack, kMostPlanes = S::kSize == 2 ? 2 : 1;

  // The cells that the divisor counts along an axis.
  struct Counted {
    int low, begin, end;
    GRADOPS_DEVICE int of(int output, int size, int stride) const {
      const int first = output * stride - low;
      return larger(smaller(first + size, end) - larger(first, begin), 1);
    }
  };

  Input<E, int> source;
  E* result;
  int result_step, depth_window;
  Counted counted[3];
  // Of all windows, unless `counts`. Then it is looked up by the number of cells.
  Divisor divisor, by_cells[kMostPlanes * S::kSize * S::kSize];
  bool counts = false;

  AverageStencil(const PoolCall& call)
      : source(call.source),
        result(static_cast<E*>(call.result.data)),
        result_step(int(call.result.problem_step)),
        depth_window(int(call.geometry.window.axes[1].window)) {
    const Window& window = call.geometry.window;
    for (int i = 0; i < 3; ++i) {
      const Axis& axis = window.axes[i + 1];
      const Index begin = call.count_padding ? -axis.low : 0;
      const Index end = axis.input + (call.count_padding ? axis.high : 0);
      counted[i] = {int(axis.low), int(begin), int(end)};
      counts |= begin > -axis.low || end < (axis.output - 1) * axis.stride + axis.window - axis.low;
    }
    counts &= call.divisor == 0;
    const float value = call.divisor != 0 ? float(call.divisor) : float(window.taps());
    divisor = {value, 1 / value};
    for (int cells = 1; Divisor& entry : by_cells) entry = {float(cells), 1.0f / cells}, ++cells;
  }

  struct Worker {
    using Pixel = Raw<E, V>;
    using Value = Pack<float, V>;
    using Open = Value;

    const AverageStencil& pool;
    const E* source;
    E* result;
    int planes;

    GRADOPS_DEVICE Worker(const AverageStencil& pool, const StencilShape<S>& shape,
                          const Walk& walk)
        : pool(pool),
          source(pool.source.of(walk.problem)),
          result(pool.result + walk.problem * pool.result_step),
          planes(pool.counted[0].of(S::kTransposed ? shape.source_plane(walk) : walk.plane,
                                    pool.depth_window, shape.depth_stride.divisor)) {}

    GRADOPS_DEVICE Pixel read(Place place) const { return place.read<V>(source); }
    GRADOPS_DEVICE Value prepare(const Pixel& pixel, int row, int column) const {
      const Value values = widened<E, V>(pixel);
      return S::kTransposed ? divisor_at(row, column).divide(values) : values;
    }
    GRADOPS_DEVICE Open open(int, int) const { return {}; }

    // The row's sum comes first, which the compiler then shares among the open rows.
    GRADOPS_DEVICE void add(Open& sums, const Value* row, int column, int, int) const {
      Value in_row = broadcast<V>(-0.0f);
      for_each_tap<S>(row, column, [&](const Value& values, int) { in_row += values; });
      sums += in_row;
    }
    GRADOPS_DEVICE void finish(const Open& sums, Place place, int row, int column) const {
      place.write<V>(result,
                     narrowed<E, V>(S::kTransposed ? sums : divisor_at(row, column).divide(sums)));
    }

   private:
    GRADOPS_DEVICE Divisor divisor_at(int row, int column) const {
      if (!pool.counts) return pool.divisor;
      const int cells = planes * pool.counted[1].of(row, S::kSize, S::kStride) *
                        pool.counted[2].of(column, S::kSize, S::kStride);
      return pool.by_cells[cells - 1];
    }
  };
};

}  // namespace gradops::cuda
