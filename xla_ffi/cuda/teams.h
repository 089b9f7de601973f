// How a block makes sums for each channel. It has `lanes` packs of channels, and one slice of the
// work. Its threads of one pack, a team, share that out, and at the end add up their sums in order.
#pragma once

#include "cuda/indexing.h"
#include "cuda/pack.h"

namespace gradops::cuda {

inline constexpr int kTeamThreads = 128, kMostLanes = 32;

// The spare column keeps the rows in different banks.
template <class Sums, int Rows>
using TeamSums = Sums[Rows][kTeamThreads + 1];

struct Teams {
  Divider<int> lanes;
  int members;
  Index packs;

  // `most_lanes` should let a warp read long runs, and leave each lane a team.
  Teams(Index pack_count, Index most_lanes)
      : lanes(even_piece(pack_count, most_lanes)),
        members(kTeamThreads / lanes.divisor),
        packs(pack_count) {}

  Index lane_sets() const { return ceil_div(packs, lanes.divisor); }

  // Enough slices of these tasks to fill the GPU, if each has that many sets of lanes.
  Index count_slices(Index tasks, Index copies) const {
    const Index rounds = ceil_div(tasks, members), threads = copies * lane_sets() * kTeamThreads;
    return ceil_div(rounds, ceil_div(rounds, ceil_div(wanted_threads() / 2, threads)));
  }
  Index slice_tasks(Index tasks, Index slices) const {
    return round_up(ceil_div(tasks, slices), members);
  }

  // Calls visit(row, lane) on one thread for each row of each lane that has a pack.
  template <class Visit>
  GRADOPS_DEVICE void share_out(int rows, Index first_pack, Visit visit) const {
    GRADOPS_NO_UNROLL
    for (int item = thread_index(); item < rows * lanes.divisor; item += kTeamThreads) {
      int row = item;
      const int lane = lanes.take(row);
      if (first_pack + lane < packs) visit(row, lane);
    }
  }

  // Calls put(row, lane, total) with each team's totals of `own`. The whole block must call it,
  // with a barrier before it uses `shared` again.
  template <class Sums, int Rows, class Put>
  GRADOPS_DEVICE void add_up(const Sums (&own)[Rows], Sums (*shared)[kTeamThreads + 1],
                             Index first_pack, Put put) const {
    GRADOPS_UNROLL
    for (int row = 0; row < Rows; ++row) shared[row][thread_index()] = own[row];
    barrier();
    share_out(Rows, first_pack, [&](int row, int lane) {
      Sums total{};
      GRADOPS_NO_UNROLL
      for (int i = 0; i < members; ++i) total += shared[row][i * lanes.divisor + lane];
      put(row, lane, total);
    });
  }
};

}  // namespace gradops::cuda
