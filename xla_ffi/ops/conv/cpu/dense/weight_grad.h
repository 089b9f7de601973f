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

template <class E>
void dense_grad(const DenseGradPlan& plan, const WeightGradArrays& arrays, Index task,
                std::byte* scratch) {
  using T = Sum<E>;
  const Tiling& tiling = plan.tiling;
  const Panels& panels = plan.panels;
  const Range own_panels =
      piece(take_coordinate(task, plan.panel_blocks), plan.panel_block, panels.count);
  const Range channels =
      piece(take_coordinate(task, plan.channel_blocks), plan.channel_block, plan.group_inputs);
  const Range groups =
      piece(take_coordinate(task, plan.group_blocks), plan.group_block, panels.sets);
  const Index slice = take_coordinate(task, plan.slices.count), problem = task;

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
      for (Index panel = own_panels.begin; panel < own_panels.end; ++panel) {
        const Range columns = panels.columns_of(panel);
        visit(group, group * panels.columns + columns.begin, columns.size(), sums);
        sums += plan.panel_sums;
      }
    }
  };

  const auto x = Pixels{arrays.x.of<E>(problem), plan.x}.from(groups.begin * plan.group_inputs +
                                                              channels.begin);
  const Pixels dy{arrays.dy.of<E>(problem), plan.dy};
  const Range tiles = plan.slices.tiles_of(slice);
  PrefetchStream ahead;
  for (Index tile = tiles.begin; tile < tiles.end; ++tile) {
    const Box box = tile_box(tiling, tile);
    if (tile + 1 < tiles.end && plan.group_blocks == 1) {
      fetch_tile<E>(tiling, tile + 1, {plan.channel_blocks == 1 ? x.data : nullptr, plan.x},
                    {plan.panel_blocks == 1 ? dy.data : nullptr, plan.dy}, plan.terms, ahead);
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

    for_each_panel([&](Index group, Index column, Index columns, T* sums) {
      const Index vectors = ceil_div(columns, kLanes<T>);
      T* const packed = plan.packed.in<T>(scratch);
      pack_positions(dy.from(column), rows, columns, packed);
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
          .b = packed,
          .earlier = tile == tiles.begin ? nullptr : sums,
          .epilogue = {},
          .c = sums,
          .c_rows = nullptr,
          .columns = columns,
          .ahead = &ahead};
      plan.gemm->multiply(product, row_count, vectors);
    });
  }

  const GradientSlice<E> dw{arrays.dw, plan.slices.count, problem, slice};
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
