// The weight gradient as a product: (taps, input channels) x positions times dy. A task keeps one
// block of dw in scratch and adds the tiles of one slice to it.
#pragma once

#include "ops/conv/cpu/dense/plan.h"
#include "ops/conv/cpu/stage.h"

namespace gradops::GRADOPS_ISA {

// Both arrays hold bfloat16 values widened to float32. Each of `firsts` becomes a pair of bfloat16:
// itself, and its partner in `seconds`.
inline void zip_halves(void* firsts, const void* seconds, Index count) {
  float* const to = static_cast<float*>(firsts);
  for (Index i = 0; i < count; i += kLanes<float>) {
    const auto second = (FloatBits)load(static_cast<const float*>(seconds) + i, count - i);
    store(to + i, (Vec<float>)((FloatBits)load(to + i, count - i) >> 16 | second), count - i);
  }
}

struct DenseGradTask {
  Range panels, channels, groups;
  Index slice, problem;
  GRADOPS_INLINE DenseGradTask(const DenseGradPlan& plan, Index task)
      : panels(
            piece(take_coordinate(task, plan.panel_blocks), plan.panel_block, plan.panels.count)),
        channels(piece(take_coordinate(task, plan.channel_blocks), plan.channel_block,
                       plan.group_inputs)),
        groups(piece(take_coordinate(task, plan.group_blocks), plan.group_block, plan.panels.sets)),
        slice(take_coordinate(task, plan.slices.count)),
        problem(task) {}
};

// Starts fetching what a task reads for one tile.
template <class E>
void fetch_tile(const DenseGradPlan& plan, Pixels<const E> x, Pixels<const E> dy,
                const DenseGradTask& task, Index tile, PrefetchStream& ahead) {
  const Box box = tile_box(plan.tiling, tile);
  const Index first = task.groups.begin * plan.group_inputs + task.channels.begin;
  ahead.start(x.addresses(source_range(plan.tiling, box),
                          {first, first + task.groups.size() * task.channels.size()}),
              dy.addresses(result_range(plan.tiling, box),
                           plan.panels.columns_of(task.groups, task.panels)),
              plan.terms, plan.tiling.tile_positions);
}

// Starts fetching a task's block of a dw that has one tap.
template <class E>
void fetch_block(const DenseGradPlan& plan, const E* dw, const DenseGradTask& task,
                 PrefetchStream& ahead) {
  const WeightSteps& steps = plan.weight_steps;
  const Range inputs = task.channels, outputs = plan.panels.columns_of(task.groups, task.panels);
  ahead.start(steps.output == 1 ? Pixels{dw, {steps.input, 1}}.addresses(inputs, outputs)
                                : Pixels{dw, {steps.output, 1}}.addresses(outputs, inputs),
              {}, plan.terms, plan.tiling.tile_positions);
}

template <class E>
void dense_grad(const DenseGradPlan& plan, const WeightGradArrays& arrays, Index task,
                std::byte* scratch) {
  using T = Sum<E>;
  const Tiling& tiling = plan.tiling;
  const Panels& panels = plan.panels;
  const DenseGradTask own(plan, task), next(plan, task + 1);
  const Range channels = own.channels, groups = own.groups;

  // A pair lies where one widened element would, so it doubles offsets into a.
  const Index pair = plan.gemm->terms_per_step;
  Index* const weight_rows = plan.weight_rows.in<Index>(scratch);
  Index row_count = 0;
  for (Index slot : tiling.tap_slots) {
    for (Index c = 0; c < channels.size(); ++c)
      weight_rows[row_count++] = (slot * plan.pitch + c) * pair;
  }
  pad_rows(weight_rows, row_count);

  const auto for_each_panel = [&](auto visit) {
    T* sums = plan.sums.in<T>(scratch);
    for (Index group = groups.begin; group < groups.end; ++group) {
      for (Index panel = own.panels.begin; panel < own.panels.end; ++panel) {
        const Range columns = panels.columns_of(panel);
        visit(group, group * panels.columns + columns.begin, columns.size(), sums);
        sums += plan.panel_sums;
      }
    }
  };

  const Pixels whole_x{(plan.swaps ? arrays.dy : arrays.x).of<E>(own.problem), plan.x};
  const Pixels dy{(plan.swaps ? arrays.x : arrays.dy).of<E>(own.problem), plan.dy};
  const auto x = whole_x.from(groups.begin * plan.group_inputs + channels.begin);
  const Range tiles = plan.slices.tiles_of(own.slice);
  PrefetchStream ahead;
  for (Index tile = tiles.begin; tile < tiles.end; ++tile) {
    const Box box = tile_box(tiling, tile);
    if (tile + 1 < tiles.end) {
      fetch_tile(plan, whole_x, dy, own, tile + 1, ahead);
    } else if (plan.slices.count == 1 && tiling.tap_weights.size == 1) {
      fetch_block(plan, arrays.dw.of<E>(own.problem), own, ahead);
    } else if (next.problem == own.problem) {
      fetch_tile(plan, whole_x, dy, next, plan.slices.tiles_of(next.slice).begin, ahead);
    }
    const auto stage_x = [&](Index offset, Region to) {
      return stage<E>(*plan.widening, tiling, box, {x.data + offset, x.image},
                      groups.size() * channels.size(), plan.pitch,
                      {to, plan.tile.copies, plan.tile.rows}, scratch);
    };
    const void* const staged = tiling.in_place ? x.data : stage_x(0, plan.tile.staged);
    if (pair > 1) {
      zip_halves(plan.tile.staged.in<T>(scratch), stage_x(plan.x_partner, plan.partners),
                 tiling.slots * plan.pitch);
    }
    const Rows rows = list_rows(tiling, box, tiling.phases[0], plan.tile.rows.in<Row>(scratch));
    TermRun* const runs = plan.runs.in<TermRun>(scratch);
    for (Index i = 0; i < rows.rows.size; ++i)
      runs[i] = {rows.rows[i].slot * plan.pitch * pair, rows.width * pair};

    const Index first_pixel = rows.rows[0].pixel;
    const bool follow_on =
        rows.rows[rows.rows.size - 1].pixel == first_pixel + (rows.rows.size - 1) * rows.width;
    for_each_panel([&](Index group, Index column, Index columns, T* sums) {
      const Index vectors = ceil_div(columns, kLanes<T>);
      T* const packed = plan.packed.in<T>(scratch);
      const bool in_place = plan.dy_in_place && follow_on && columns % kLanes<T> == 0;
      const void* const unpacked = dy.data + first_pixel * dy.image.channels + column;
      if (!in_place) pack_positions(dy.from(column), rows, columns, packed);
      if (pair > 1) {
        T* const partners = plan.partners.in<T>(scratch);
        pack_positions(Pixels{dy.data + plan.dy_partner, dy.image}.from(column), rows, columns,
                       partners);
        zip_halves(packed, partners, rows.rows.size * rows.width * vectors * kLanes<T>);
      }
      const Product product{
          .a = static_cast<const T*>(staged) + (group - groups.begin) * channels.size(),
          .rows = weight_rows,
          .a_step = tiling.axes[kWidth].slot_step * plan.pitch,
          .runs = {runs, rows.rows.size},
          .b = in_place ? unpacked : packed,
          .b_step = in_place ? dy.image.channels : vectors * kLanes<T>,
          .earlier = tile == tiles.begin ? nullptr : sums,
          .epilogue = {},
          .c = sums,
          .c_rows = nullptr,
          .columns = columns,
          .ahead = &ahead};
      plan.gemm->multiply(product, row_count, vectors);
    });
  }

  const GradientSlice<E> dw{arrays.dw, plan.slices.count, own.problem, own.slice};
  const WeightSteps& steps = plan.weight_steps;
  for_each_panel([&](Index, Index column, Index columns, const T* sums) {
    const Index width = round_up(columns, kLanes<T>);
    for (Index tap : tiling.tap_weights) {
      dw.write(steps.first + tap * steps.tap + channels.begin * steps.input + column * steps.output,
               steps.input, steps.output, sums, width, channels.size(), columns);
      sums += channels.size() * width;
    }
  });
}

}  // namespace gradops::GRADOPS_ISA
