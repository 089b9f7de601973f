// A depthwise layer's dx, dw and bias gradient for one transposed stencil, in one pass over dy.
//
// Threads walk down dy. Beside each open pixel of dx they hold that of x, which meets the same
// pixels of dy through the same taps. The sums of dw take the registers, so the weights stay in
// shared memory. Teams share out the walks: see cuda/teams.h.
#pragma once

#include "cuda/stencil.h"
#include "cuda/teams.h"
#include "ops/conv/cuda/gradients.h"

namespace gradops::cuda {

template <class E, class S>
struct DepthwiseBackwardStencil {
  static constexpr int V = S::kPack, K = S::kSize, kThreads = kTeamThreads;
  static constexpr int kNewRows = S::kResultRows, kColumns = S::kResultColumns;
  using Sums = Pack<float, V>;
  struct Loads {
    Raw<E, V> dy[1][S::kSourceColumns], x[kNewRows][kColumns];
  };
  struct OpenRow {
    Sums x[kColumns], dx[kColumns];
  };
  struct Totals {
    Sums dw[K][K], dbias[1];
  };
  struct Shared {
    Sums weights[K * K][kMostLanes];
    TeamSums<Sums, K> sums;
  };

  StencilShape<S> shape;
  Teams teams;
  Divider<int> lane_sets, slices;
  int walks, slice_walks;
  Input<E, int> x, dy, weights;
  E* dx;
  int dx_step;
  GradientSums<E, int> sums;

  DepthwiseBackwardStencil(const BackwardCall& call, const StencilShape<S>& shape,
                           const Teams& teams, Index slices, const Device& device)
      : shape(shape),
        teams(teams),
        lane_sets(teams.lane_sets()),
        slices(slices),
        walks(int(shape.walks())),
        slice_walks(int(teams.slice_tasks(walks, slices))),
        x(call.arrays.x),
        dy(call.arrays.dy),
        weights(call.weights),
        dx(static_cast<E*>(call.dx.data)),
        dx_step(int(call.dx.problem_step)),
        sums(call, slices, device) {}

  GRADOPS_DEVICE void operator()(Index block, Shared& shared) const {
    int problem = int(block), member = thread_index();
    const int first_pack = lane_sets.take(problem) * teams.lanes.divisor;
    const int slice = slices.take(problem), own_lane = teams.lanes.take(member);
    const auto weight = [&](int tap, int lane) {
      return tap * shape.channels + (first_pack + lane) * V;
    };
    teams.share_out(K * K, first_pack, [&](int tap, int lane) {
      shared.weights[tap][lane] = load<V>(weights.of(problem) + weight(tap, lane));
    });
    barrier();

    Totals totals = {};
    if (member < teams.members && first_pack + own_lane < shape.packs.divisor) {
      const int end = smaller((slice + 1) * slice_walks, walks);
      for (int index = slice * slice_walks + member; index < end; index += teams.members)
        add_walk(totals, shape.walk(index, weight(0, own_lane)), problem, shared, own_lane);
    }

    GRADOPS_UNROLL
    for (int row = 0; row < K; ++row) {
      teams.add_up(totals.dw[row], shared.sums, first_pack, [&](int tap, int lane, Sums total) {
        sums.dw.put(problem, slice, weight(row * K + tap, lane), total);
      });
      barrier();
    }
    if (!sums.has_dbias) return;
    teams.add_up(totals.dbias, shared.sums, first_pack, [&](int, int lane, Sums total) {
      sums.dbias.put(problem, slice, weight(0, lane), total);
    });
  }

 private:
  GRADOPS_DEVICE void add_walk(Totals& totals, const Walk& walk, int problem, const Shared& shared,
                               int lane) const {
    const int plane = shape.source_plane(walk);
    const int first_row = larger(shape.result_row(walk.begin), 0);
    const int rows = smaller(shape.result_row(walk.end), shape.height.results) - first_row;
    const auto is_own = [&](int row) { return within(row - first_row, rows); };
    const auto place = [&](int row, int column) {
      return shape.place(shape.result_offset(walk, row), column,
                         is_own(row) ? walk.real_results : 0);
    };
    const auto fetch = [&](Loads& loads, int step) {
      shape.fetch(loads.dy, walk, plane, step,
                  [&](Place at) { return at.read<V>(dy.of(problem)); });
      GRADOPS_UNROLL
      for (int i = 0; i < kNewRows * kColumns; ++i) {
        const int r = i / kColumns, c = i % kColumns, row = shape.result_row(step) + K - kNewRows;
        loads.x[r][c] = place(row + r, c).template read<V>(x.of(problem));
      }
    };

    OpenRow open[K] = {};
    const auto use = [&](const Loads& loads, int step, auto refill) {
      Sums values[S::kSourceColumns];
      GRADOPS_UNROLL
      for (int c = 0; c < S::kSourceColumns; ++c) values[c] = opaque(widened<E, V>(loads.dy[0][c]));
      advance(open, loads);
      refill();
      if (step >= walk.begin || walk.begin == 0) add_to_bias(totals.dbias[0], values, walk);
      // Pixels that dy lacks are skipped: a zero in their place would spread a NaN of x.
      const bool has_row = within(plane, shape.source_planes) &&
                           within(shape.source_row(step), shape.height.sources);
      const int row = shape.result_row(step), column = opaque(lane);
      GRADOPS_UNROLL
      for (int o = 0; o < K; ++o) {
        if (!has_row || !is_own(row + o)) continue;
        GRADOPS_UNROLL
        for (int tap = 0; tap < K; ++tap) {
          add_tap(open[o], totals.dw[o][tap], values, shared.weights[o * K + tap][column], tap,
                  walk.real_sources);
        }
      }
      GRADOPS_UNROLL
      for (int i = 0; i < kNewRows * kColumns; ++i) {
        const int r = i / kColumns, c = i % kColumns;
        place(row + r, c).template write<V>(dx + problem * dx_step, narrowed<E, V>(open[r].dx[c]));
      }
    };
    for_each_step<S::kAhead, Loads>(walk.begin - S::kHalo, walk.end, fetch, use);
  }

  // Drops the rows that the last step stored, and opens as many new ones.
  GRADOPS_DEVICE static void advance(OpenRow (&open)[K], const Loads& loads) {
    GRADOPS_UNROLL
    for (int o = 0; o < K - kNewRows; ++o) open[o] = open[o + kNewRows];
    GRADOPS_UNROLL
    for (int i = 0; i < kNewRows * kColumns; ++i) {
      const int r = i / kColumns, c = i % kColumns;
      open[K - kNewRows + r].x[c] = opaque(widened<E, V>(loads.x[r][c]));
      open[K - kNewRows + r].dx[c] = {};
    }
  }

  // A strip's halo belongs to the strip before it, if there is one.
  GRADOPS_DEVICE static void add_to_bias(Sums& dbias, const Sums* values, const Walk& walk) {
    GRADOPS_UNROLL
    for (int c = 0; c < S::kSourceColumns; ++c) {
      if (c >= S::kHalo || walk.result_column <= 0) dbias += values[c];
    }
  }

  GRADOPS_DEVICE static void add_tap(OpenRow& row, Sums& dw, const Sums* values, Sums weight,
                                     int tap, unsigned real_sources) {
    GRADOPS_UNROLL
    for (int c = 0; c < kColumns; ++c) {
      const int source = S::source_column(c, tap);
      if (source < 0) continue;
      add_product(row.dx[c], values[source], weight);
      if (real_sources >> source & 1) add_product(dw, values[source], row.x[c]);
    }
  }
};

}  // namespace gradops::cuda
