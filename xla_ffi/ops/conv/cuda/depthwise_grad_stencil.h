// A depthwise layer's weight gradient for one stencil. Threads walk down x as the forward pass's
// do, with rows of dy where that has open results, and sum all taps of one plane in registers.
// Teams share out the walks: see cuda/teams.h.
#pragma once

#include "cuda/pack.h"
#include "cuda/stencil.h"
#include "cuda/teams.h"
#include "ops/conv/call.h"

namespace gradops::cuda {

template <class E, class S>
struct DepthwiseGradStencil {
  static constexpr int V = S::kPack, K = S::kSize, kThreads = kTeamThreads;
  using Sums = Pack<float, V>;
  using Values = Sums[S::kSourceRows][S::kSourceColumns];
  using OpenRows = Sums[S::kOpenRows][S::kStrip];
  struct Loads {
    Raw<E, V> x[S::kSourceRows][S::kSourceColumns], dy[S::kStrip];
  };
  struct Shared {
    TeamSums<Sums, K> sums;
  };

  StencilShape<S> shape;
  Teams teams;
  Divider<int> lane_sets, depth_taps, slices;
  int walks, slice_walks;
  Input<E, int> x, dy;
  SliceOutput<E, int> dw;

  GRADOPS_DEVICE void operator()(Index block, Shared& shared) const {
    int problem = int(block), member = thread_index();
    const int first_pack = lane_sets.take(problem) * teams.lanes.divisor;
    const int depth_tap = depth_taps.take(problem), slice = slices.take(problem);
    const int pack = first_pack + teams.lanes.take(member);

    Sums sums[K][K] = {};
    if (member < teams.members && pack < shape.packs.divisor) {
      const int end = smaller((slice + 1) * slice_walks, walks);
      for (int index = slice * slice_walks + member; index < end; index += teams.members)
        add_walk(sums, shape.walk(index, pack * V), x.of(problem), dy.of(problem), depth_tap);
    }

    GRADOPS_UNROLL
    for (int row = 0; row < K; ++row) {
      if (row > 0) barrier();
      teams.add_up(sums[row], shared.sums, first_pack, [&](int tap, int lane, Sums total) {
        const int weight = ((depth_tap * K + row) * K + tap) * shape.channels;
        dw.put(problem, slice, weight + (first_pack + lane) * V, total);
      });
    }
  }

 private:
  GRADOPS_DEVICE void add_walk(Sums (&sums)[K][K], const Walk& walk, const E* inputs,
                               const E* gradients, int depth_tap) const {
    const int plane = shape.source_plane(walk) + depth_tap;
    if (!within(plane, shape.source_planes)) return;
    const auto fetch = [&](Loads& loads, int step) {
      shape.fetch(loads.x, walk, plane, step, [&](Place place) { return place.read<V>(inputs); });
      const unsigned real = step + S::kHalo < walk.end ? walk.real_results : 0;
      const int offset = shape.result_offset(walk, step + S::kHalo);
      GRADOPS_UNROLL
      for (int c = 0; c < S::kStrip; ++c)
        loads.dy[c] = shape.place(offset, c, real).template read<V>(gradients);
    };

    OpenRows open = {};
    const auto use = [&](const Loads& loads, int step, auto refill) {
      Values values;
      GRADOPS_UNROLL
      for (int i = 0; i < S::kSourceRows * S::kSourceColumns; ++i) {
        const int r = i / S::kSourceColumns, c = i % S::kSourceColumns;
        values[r][c] = opaque(widened<E, V>(loads.x[r][c]));
      }
      GRADOPS_UNROLL
      for (int c = 0; c < S::kStrip; ++c) {
        GRADOPS_UNROLL
        for (int o = 0; o < S::kHalo; ++o) open[o][c] = open[o + 1][c];
        open[S::kHalo][c] = opaque(widened<E, V>(loads.dy[c]));
      }
      refill();
      // Wide windows leave out the rows of padding.
      if (S::kHalo <= 2 || within(shape.source_row(step), shape.height.sources))
        add_step(sums, values, open, walk, step);
    };
    for_each_step<S::kAhead, Loads>(walk.begin - S::kHalo, walk.end, fetch, use);
  }

  // Outputs that the walk lacks are skipped: a zero in their place would spread a NaN of x.
  GRADOPS_DEVICE static void add_step(Sums (&sums)[K][K], const Values& values,
                                      const OpenRows& open, const Walk& walk, int step) {
    GRADOPS_UNROLL
    for (int o = 0; o < S::kOpenRows; ++o) {
      if (!within(step + o - walk.begin, walk.end - walk.begin)) continue;
      GRADOPS_UNROLL
      for (int c = 0; c < S::kStrip; ++c) {
        if (c > 0 && !(walk.real_results >> c & 1)) continue;
        GRADOPS_UNROLL
        for (int i = 0; i < S::kSourceRows * K; ++i) {
          const int r = i / K, tap = i % K, row_tap = S::row_tap(r, o);
          if (row_tap >= 0)
            add_product(sums[row_tap][tap], values[r][S::source_column(c, tap)], open[o][c]);
        }
      }
    }
  }
};

template <class E, class S>
void launch_grad_stencil(const WeightGradCall& call, const StencilShape<S>& shape,
                         const Teams& teams, Index slices, const Device& device) {
  const ConvGeometry& geometry = call.geometry;
  const Index lane_sets = teams.lane_sets();
  const Index depth_taps = geometry.window.axes[1].window;
  const DepthwiseGradStencil<E, S> kernel{
      shape,
      teams,
      lane_sets,
      depth_taps,
      slices,
      int(shape.walks()),
      int(teams.slice_tasks(shape.walks(), slices)),
      call.arrays.x,
      call.arrays.dy,
      {call.arrays.dw.data, device, slices, geometry.weights()}};
  launch(device, kernel, geometry.problems * slices * depth_taps * lane_sets);
}

}  // namespace gradops::cuda
