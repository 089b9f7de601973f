// Every pass of a 1-D depthwise layer at stride 1, in either layout.
//
// A thread loads a run of the source with the cells that its windows reach, and makes a run of the
// result. For dx the source is dy, and the taps are reversed. With Gradients, the same cells of dy
// also meet a run of x, for dw and the bias gradient. Teams share out the runs: see cuda/teams.h.
#pragma once

#include "cuda/teams.h"
#include "ops/conv/cuda/gradients.h"
#include "ops/conv/cuda/line.h"

namespace gradops::cuda {

// What a pass reads and writes. The result and the weights may be null if there are gradients.
struct LineArrays {
  Operand source, weights, bias, x;
  Result result;
};

struct NoSums {};

template <class E, class L, bool Gradients>
struct DepthwiseLine {
  static constexpr int V = L::kChannels, K = L::kTaps, T = L::kRun, kThreads = kTeamThreads;
  using Cell = Pack<float, V>;
  using Reach = Cell[T + K - 1];
  using Outputs = std::conditional_t<Gradients, GradientSums<E, Index>, NoSums>;
  struct Shared {
    Cell weights[K][L::kChannelsFirst ? 1 : kMostLanes];
    TeamSums<Cell, Gradients ? K + 1 : 1> sums;
  };

  Teams teams;
  Divider<Index> lane_sets, slices, examples_runs;
  Divider<int> line_runs;
  Index runs, slice_runs;
  Lines<E, L> source, x, result;
  Input<E, Index> weights, bias;
  WeightSteps steps;
  int taps, low;
  Outputs outputs;

  static Index count_runs(const ConvGeometry& geometry, bool mirrored) {
    const Axis& axis = geometry.window.axes[kWidth];
    return ceil_div(mirrored ? axis.input : axis.output, T);
  }

  DepthwiseLine(const ConvGeometry& geometry, bool mirrored, const LineArrays& arrays,
                const Teams& teams, Index slices, const Outputs& outputs)
      : DepthwiseLine(geometry, geometry.window.axes[kWidth], mirrored, arrays, teams, slices,
                      outputs) {}

  GRADOPS_DEVICE void operator()(Index block, Shared& shared) const {
    Index problem = block;
    int member = thread_index();
    const Index first_pack = lane_sets.take(problem) * teams.lanes.divisor;
    const Index slice = slices.take(problem);
    const int own_lane = teams.lanes.take(member);
    const auto channel = [&](int lane) { return (first_pack + lane) * V; };
    const auto weight = [&](int tap, int lane) {
      return steps.first + tap * steps.tap + channel(lane) * steps.output;
    };
    if (result.data) {
      teams.share_out(taps, first_pack, [&](int tap, int lane) {
        shared.weights[tap][lane] = load<V>(weights.of(problem) + weight(tap, lane));
      });
    }
    barrier();

    // Those of dw, and then the bias gradient.
    Cell sums[K + 1] = {};
    if (member < teams.members && first_pack + own_lane < teams.packs)
      add_runs(sums, problem, channel(own_lane), slice, member, shared, own_lane);
    if constexpr (Gradients) {
      teams.add_up(sums, shared.sums, first_pack, [&](int tap, int lane, Cell total) {
        if (tap < taps) outputs.dw.put(problem, slice, weight(tap, lane), total);
        if (tap == K && outputs.has_dbias) outputs.dbias.put(problem, slice, channel(lane), total);
      });
    }
  }

 private:
  DepthwiseLine(const ConvGeometry& geometry, const Axis& axis, bool mirrored,
                const LineArrays& arrays, const Teams& teams, Index slices, const Outputs& outputs)
      : teams(teams),
        lane_sets(teams.lane_sets()),
        slices(slices),
        examples_runs(count_runs(geometry, mirrored)),
        line_runs(examples_runs.divisor),
        runs(geometry.window.axes[0].input * line_runs.divisor),
        slice_runs(teams.slice_tasks(runs, slices)),
        source(arrays.source, geometry.groups, mirrored ? axis.output : axis.input),
        x(arrays.x, geometry.groups, axis.input),
        result({arrays.result.data, arrays.result.problem_step}, geometry.groups,
               mirrored ? axis.input : axis.output),
        weights(arrays.weights),
        bias(arrays.bias),
        steps(geometry.weight_steps()),
        taps(int(axis.window)),
        low(int(mirrored ? axis.window - 1 - axis.low : axis.low)),
        outputs(outputs) {
    if (mirrored) steps.first = (taps - 1) * steps.tap, steps.tap = -steps.tap;
  }

  GRADOPS_DEVICE void add_runs(Cell (&sums)[K + 1], Index problem, Index channel, Index slice,
                               int member, const Shared& shared, int lane) const {
    const E* const sources = source.first_line(problem, channel);
    const E* const inputs = Gradients ? x.first_line(problem, channel) : nullptr;
    const E* const results = result.data ? result.first_line(problem, channel) : nullptr;
    const Cell start = !Gradients && bias.data ? load<V>(bias.of(problem) + channel) : Cell{};
    Index example = slice * slice_runs + member;
    Index left = smaller((slice + 1) * slice_runs, runs) - example;
    int run = int(examples_runs.take(example));
    GRADOPS_NO_UNROLL
    for (; left > 0; left -= teams.members) {
      Reach reach;
      Cell cells[T];
      source.read(reach, sources, example, run * T - low, T + taps - 1);
      if constexpr (Gradients) {
        x.read(cells, inputs, example, run * T);
        for_each_product([&](int tap, int i) { add_product(sums[tap], reach[i + tap], cells[i]); });
        // The runs' reaches overlap, and the last takes the end of dy.
        GRADOPS_UNROLL
        for (int i = 0; i < T + K - 1; ++i) {
          if (i < T || run == line_runs.divisor - 1) sums[K] += reach[i];
        }
      }
      if (!Gradients || results) {
        const int column = opaque(lane);
        GRADOPS_UNROLL
        for (int i = 0; i < T; ++i) cells[i] = start;
        for_each_product([&](int tap, int i) {
          add_product(cells[i], reach[i + tap], shared.weights[tap][column]);
        });
        result.write(cells, results, example, run * T);
      }
      int next = run + teams.members;
      run = line_runs.take(next), example += next;
    }
  }

  // Taps that the window lacks are skipped: a zero weight would spread a NaN, even back in time.
  template <class Visit>
  GRADOPS_DEVICE void for_each_product(Visit visit) const {
    const int count = opaque(taps);
    GRADOPS_UNROLL
    for (int tap = 0; tap < K; ++tap) {
      if (tap >= 2 && tap >= count) break;
      GRADOPS_UNROLL
      for (int i = 0; i < T; ++i) visit(tap, i);
    }
  }
};

}  // namespace gradops::cuda
