// Forward pass and input gradient as a product: positions x (taps, source channels) times the
// packed weights. Rows are read where they lie in the staged tile, so there is no im2col matrix.
#pragma once

#include "ops/conv/cpu/dense/plan.h"
#include "ops/conv/cpu/stage.h"

namespace gradops::GRADOPS_ISA {

// Calls visit(slot, pixels) for the positions of the rows, or with `wanted` for those whose result
// pixels it marks.
template <class Visit>
GRADOPS_INLINE void for_each_wanted_run(const DensePlan& plan, const Rows& rows,
                                        const std::uint8_t* wanted, Visit visit) {
  const TiledAxis& width = plan.tiling.axes[kWidth];
  for (const Row& row : rows.rows) {
    for (Index begin = 0, end = rows.width; begin < rows.width; begin = end + 1) {
      if (wanted) {
        for (end = begin; end < rows.width && wanted[row.pixel + end * width.result_step];) ++end;
      }
      if (end == begin) continue;
      visit(row.slot + begin * width.slot_step,
            PixelRun{row.pixel + begin * width.result_step, end - begin, width.result_step});
    }
  }
}

// Writes whole vectors, so `list` needs room for one more.
GRADOPS_INLINE void list_evenly(Index* list, Index count, Index first, Index step) {
  Ints<double> values = first + lane_numbers<double>() * step;
  for (Index i = 0; i < count; i += kLanes<double>, values += kLanes<double> * step) {
    write_lanes(list + i, values, kLanes<double>);
  }
}

// Lists where each position of a phase reads and writes. Returns their number.
inline Index list_positions(const DensePlan& plan, const Rows& rows, const std::uint8_t* wanted,
                            std::byte* scratch) {
  const Index slot_step = plan.tiling.axes[kWidth].slot_step;
  Index* const source_offsets = plan.source_offsets.in<Index>(scratch);
  Index* const result_offsets = plan.result_offsets.in<Index>(scratch);
  Index count = 0;
  const Index pitch = plan.pitch, channels = plan.result.channels;
  for_each_wanted_run(plan, rows, wanted, [&](Index slot, PixelRun run) {
    list_evenly(source_offsets + count, run.count, slot * pitch, slot_step * pitch);
    list_evenly(result_offsets + count, run.count, run.first * channels, run.step * channels);
    count += run.count;
  });
  pad_rows(source_offsets, count);
  pad_rows(result_offsets, count);
  return count;
}

// Moves the sums of the listed positions, which are `pitch` apart, into the result.
template <class E>
void write_positions(const DensePlan& plan, const Rows& rows, const std::uint8_t* wanted,
                     Pixels<E> result, Index columns, const Sum<E>* sums, Index pitch) {
  PixelRun pending{0, 0};
  const auto flush = [&] {
    if (pending.count > 0) result.write(pending, columns, sums, pitch);
    sums += pending.count * pitch;
  };
  for_each_wanted_run(plan, rows, wanted, [&](Index, PixelRun run) {
    if (run.step == 1 && run.first == pending.first + pending.count) {
      pending.count += run.count;
    } else {
      flush();
      pending = run;
    }
  });
  flush();
}

template <class E>
void dense_tile(const DensePlan& plan, const PassArrays& arrays, Index problem, const Box& box,
                Range groups, Range own_panels, PrefetchStream& ahead, std::byte* scratch) {
  using T = Sum<E>;
  const Tiling& tiling = plan.tiling;
  const Panels& panels = plan.panels;
  const auto source =
      Pixels{arrays.source.of<E>(problem), plan.source}.from(groups.begin * plan.group_sources);
  const Gemm& gemm = *plan.gemm;
  const Index packed_bytes = element_bytes(gemm.packed);
  const Index tap_terms = round_up(plan.group_sources, gemm.terms_per_step);
  const void* staged = tiling.in_place ? source.data : nullptr;
  const TileEpilogue<T> epilogue = arrays.epilogue<T>(problem);
  const Pixels result{arrays.result.of<E>(problem), plan.result};
  T* const partial = plan.partial.in<T>(scratch);
  for (Index group = groups.begin; group < groups.end; ++group) {
    const Index first = group * panels.columns;
    fill_gaps(tiling, box, result, epilogue,
              {first + panels.columns_of(own_panels.begin).begin,
               first + panels.columns_of(own_panels.end - 1).end});
  }

  for (Index p = 0; p < tiling.phases.size; ++p) {
    const Phase& phase = tiling.phases[p];
    const Rows rows = list_rows(tiling, box, phase, plan.tile.rows.in<Row>(scratch));
    Index positions = 0;
    for (Index group = groups.begin; group < groups.end; ++group) {
      // Null, for all pixels, unless Winograd ran first and left only these to us.
      const std::uint8_t* const wanted =
          arrays.deferred.data
              ? arrays.deferred.of<std::uint8_t>(problem) + group * plan.result_pixels
              : nullptr;
      if (wanted || group == groups.begin) positions = list_positions(plan, rows, wanted, scratch);
      if (positions == 0) continue;
      if (!staged) {
        staged = stage(gemm, tiling, box, source, groups.size() * plan.group_sources, plan.pitch,
                       plan.tile, scratch);
      }
      for (Index panel = own_panels.begin; panel < own_panels.end; ++panel) {
        const Range columns = panels.columns_of(panel);
        const Index channel = group * panels.columns + columns.begin;
        const Index width = round_up(columns.size(), kLanes<T>);
        const Index earlier_weights = phase.taps.begin * tap_terms * width;
        const Index weights =
            problem * arrays.weights.problem_step + panels.offset(group, panel) + earlier_weights;
        const bool stores_directly = gemm.packed == gemm.input && plan.result.plane == 1;
        const Product product{
            .a = advance(staged, (group - groups.begin) * plan.group_sources * packed_bytes),
            .rows = plan.source_offsets.in<Index>(scratch),
            .a_step = 1,
            .runs = plan.runs.slice(plan.phase_runs[p]),
            .b = advance(arrays.weights.data, weights * packed_bytes),
            .b_step = width,
            .earlier = nullptr,
            .epilogue = epilogue.from(channel),
            .c = stores_directly ? result.data + channel : nullptr,
            .c_rows = plan.result_offsets.in<Index>(scratch),
            .columns = columns.size(),
            .ahead = &ahead};
        if (plan.fetches_weights) {
          // It runs ahead by the terms that are summed apart, or by a panel if phases share that.
          const Index depth = phase.taps.size() * tap_terms, bytes = width * packed_bytes;
          const Index lead = tiling.phases.size > 1 ? panels.depth : min(depth, kGemmDepth);
          const std::uintptr_t first = reinterpret_cast<std::uintptr_t>(product.b) + lead * bytes;
          ahead.start({first, bytes, depth, bytes}, {},
                      count_terms(positions, depth, 1, panels, gemm), depth);
        }
        multiply_deep(gemm, product, positions, width / kLanes<T>, partial);
        if (stores_directly) continue;
        write_positions(plan, rows, wanted, result.from(channel), columns.size(), partial, width);
      }
    }
  }
}

struct DenseTask {
  Range panels, groups, tiles;
  Index problem;
  GRADOPS_INLINE DenseTask(const DensePlan& plan, Index task)
      : panels(
            piece(take_coordinate(task, plan.panel_blocks), plan.panel_block, plan.panels.count)),
        groups(piece(take_coordinate(task, plan.group_blocks), plan.group_block, plan.panels.sets)),
        tiles(plan.slices.tiles_of(take_coordinate(task, plan.slices.count))),
        problem(task) {}
};

// Starts fetching what a task reads and writes for one tile.
template <class E>
void fetch_tile(const DensePlan& plan, const PassArrays& arrays, const DenseTask& task, Index tile,
                PrefetchStream& ahead) {
  const Box box = tile_box(plan.tiling, tile);
  const Range sources{task.groups.begin * plan.group_sources, task.groups.end * plan.group_sources};
  const Pixels source{arrays.source.of<E>(task.problem), plan.source};
  const Pixels result{arrays.result.of<E>(task.problem), plan.result};
  ahead.start(source.addresses(source_range(plan.tiling, box), sources),
              result.addresses(result_range(plan.tiling, box),
                               plan.panels.columns_of(task.groups, task.panels)),
              plan.terms, min(plan.panels.depth, kGemmDepth));
}

template <class E>
void dense(const DensePlan& plan, const PassArrays& arrays, Index task, std::byte* scratch) {
  const DenseTask own(plan, task), next(plan, task + 1);
  PrefetchStream ahead;
  for (Index tile = own.tiles.begin; tile < own.tiles.end; ++tile) {
    if (!plan.fetches_weights && tile + 1 < own.tiles.end) {
      fetch_tile<E>(plan, arrays, own, tile + 1, ahead);
    } else if (!plan.fetches_weights && next.problem == own.problem) {
      fetch_tile<E>(plan, arrays, next, next.tiles.begin, ahead);
    }
    dense_tile<E>(plan, arrays, own.problem, tile_box(plan.tiling, tile), own.groups, own.panels,
                  ahead, scratch);
  }
}

}  // namespace gradops::GRADOPS_ISA
