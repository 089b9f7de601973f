// The kernel that walks a stencil: see stencil.h. An operation says what is done with the pixels.
//
// It has the arrays, and `Worker worker(shape, walk)` gives a thread an object with:
//   Pixel read(place)   a pack of the source as it lies in memory
//   Value prepare(pixel, row, column)                the same, ready for use
//   Open open(row, column)                           a result with no source in it yet
//   add(open, values, result column, depth tap, row tap)   adds the taps of one source row
//   finish(open, place, row, column)   stores a result
#pragma once

#include "cuda/stencil.h"

namespace gradops::cuda {

// Calls visit(value, tap) for each of a row's source pixels that a result column has.
template <class S, class Value, class Visit>
GRADOPS_DEVICE void for_each_tap(const Value* row, int result_column, Visit visit) {
  GRADOPS_UNROLL
  for (int tap = 0; tap < S::kSize; ++tap) {
    const int column = S::source_column(result_column, tap);
    if (column >= 0) visit(row[column], tap);
  }
}

template <class S, class Operation>
struct StencilKernel {
  using Worker = typename Operation::Worker;
  using Pixels = typename Worker::Pixel[S::kDepth][S::kSourceRows][S::kSourceColumns];
  using Values = typename Worker::Value[S::kDepth][S::kSourceRows][S::kSourceColumns];
  using OpenRows = typename Worker::Open[S::kOpenRows][S::kResultColumns];
  static constexpr int kThreads = S::kThreads;

  StencilShape<S> shape;
  Operation operation;
  int items;

  GRADOPS_DEVICE void operator()(Index block) const {
    int item = int(block) * kThreads + thread_index();
    if (item >= items) return;
    const int channel = shape.packs.take(item) * S::kPack;
    const Walk walk = shape.walk(item, channel);
    const Worker worker(operation, shape, walk);

    // Wide windows leave out the steps whose source is all padding.
    constexpr bool kSkips = S::kHalo > 2;
    int first = walk.begin - S::kHalo, end = walk.end;
    if constexpr (kSkips) {
      first = larger(first, -shape.height.source_origin);
      end = smaller(end, shape.height.sources - shape.height.source_origin);
    }

    OpenRows open;
    GRADOPS_UNROLL
    for (int r = 0; r < S::kOpenRows; ++r) open_row(open, r, worker, walk, first);
    for_each_step<S::kAhead, Pixels>(
        first, end, [&](Pixels& pixels, int step) { fetch(pixels, worker, walk, step); },
        [&](const Pixels& pixels, int step, auto refill) {
          Values values;
          prepare(values, pixels, worker, walk, step);
          refill();
          add(open, values, worker);
          advance(open, worker, walk, step);
        });
    if constexpr (kSkips) {
      GRADOPS_NO_UNROLL
      for (int step = larger(end, first + 1); step < walk.end; ++step)
        advance(open, worker, walk, step);
    }
  }

 private:
  GRADOPS_DEVICE void open_row(OpenRows& open, int r, const Worker& worker, const Walk& walk,
                               int step) const {
    GRADOPS_UNROLL
    for (int c = 0; c < S::kResultColumns; ++c)
      open[r][c] = worker.open(shape.result_row(step) + r, walk.result_column + c);
  }

  GRADOPS_DEVICE void fetch(Pixels& pixels, const Worker& worker, const Walk& walk,
                            int step) const {
    GRADOPS_UNROLL
    for (int d = 0; d < S::kDepth; ++d) {
      shape.fetch(pixels[d], walk, shape.source_plane(walk) + d, step,
                  [&](Place place) { return worker.read(place); });
    }
  }

  GRADOPS_DEVICE void prepare(Values& values, const Pixels& pixels, const Worker& worker,
                              const Walk& walk, int step) const {
    GRADOPS_UNROLL
    for (int i = 0; i < S::kDepth * S::kSourceRows; ++i) {
      const int d = i / S::kSourceRows, r = i % S::kSourceRows;
      GRADOPS_UNROLL
      for (int c = 0; c < S::kSourceColumns; ++c) {
        values[d][r][c] =
            worker.prepare(pixels[d][r][c], shape.source_row(step) + r, walk.source_column + c);
      }
    }
  }

  GRADOPS_DEVICE static void add(OpenRows& open, const Values& values, const Worker& worker) {
    GRADOPS_UNROLL
    for (int i = 0; i < S::kDepth * S::kSourceRows; ++i) {
      const int d = i / S::kSourceRows, r = i % S::kSourceRows;
      GRADOPS_UNROLL
      for (int o = 0; o < S::kOpenRows; ++o) {
        if (S::row_tap(r, o) < 0) continue;
        GRADOPS_UNROLL
        for (int c = 0; c < S::kResultColumns; ++c)
          worker.add(open[o][c], values[d][r], c, d, S::row_tap(r, o));
      }
    }
  }

  // Stores the rows that a step completes, and opens as many new ones.
  GRADOPS_DEVICE void advance(OpenRows& open, const Worker& worker, const Walk& walk,
                              int step) const {
    GRADOPS_UNROLL
    for (int r = 0; r < S::kResultRows; ++r) {
      const int row = shape.result_row(step) + r;
      const bool own = step >= walk.begin && (!S::kTransposed || within(row, shape.height.results));
      const unsigned real = own ? walk.real_results : 0;
      const int offset = shape.result_offset(walk, row);
      GRADOPS_UNROLL
      for (int c = 0; c < S::kResultColumns; ++c) {
        worker.finish(open[r][c], shape.place(offset, c, real), row, walk.result_column + c);
      }
    }
    GRADOPS_UNROLL
    for (int r = 0; r < S::kOpenRows; ++r) {
      if (r + S::kResultRows < S::kOpenRows) {
        GRADOPS_UNROLL
        for (int c = 0; c < S::kResultColumns; ++c) open[r][c] = open[r + S::kResultRows][c];
      } else {
        open_row(open, r, worker, walk, step + 1);
      }
    }
  }
};

template <class S, class Operation>
void launch_stencil(const Device& device, const StencilShape<S>& shape, Index problems,
                    const Operation& operation) {
  const Index items = problems * shape.walks() * shape.packs.divisor;
  launch(device, StencilKernel<S, Operation>{shape, operation, int(items)},
         ceil_div(items, S::kThreads));
}

}  // namespace gradops::cuda
