// All three passes by Winograd's method.
// A task transforms blocks of its operands into scratch, multiplies them point by point, and
// transforms the sums back. Tiles whose results would then stray from their own windows are left to
// the direct method.
#include "cpu/simd/define_kernels.h"
#include "ops/conv/cpu/stage.h"
#include "ops/conv/cpu/winograd/filters.h"
#include "ops/conv/cpu/winograd/screen.h"
#include "ops/conv/cpu/winograd/transforms.h"

namespace gradops::GRADOPS_ISA {

// Calls visit(plain tap, channels, place in `depth`) for the parts of a range of the depth.
template <class Visit>
GRADOPS_INLINE void for_each_plain_tap(const WinogradPlan& plan, Range depth, Index most_channels,
                                       Visit visit) {
  for (Index at = depth.begin; at < depth.end;) {
    Index tap = at;
    const Index channel = take_coordinate(tap, plan.group_sources);
    const Index count = min(min(plan.group_sources - channel, depth.end - at), most_channels);
    visit(tap, Range{channel, channel + count}, at - depth.begin);
    at += count;
  }
}

// Calls visit(tile, cells) with some channels of each tile of a strip.
template <class E, class Visit>
GRADOPS_INLINE void read_tiles(const WinogradPlan& plan, const StripCells& strip,
                               Pixels<const E> array, Index channels, bool in_place,
                               std::byte* scratch, Visit visit) {
  if constexpr (std::is_same_v<E, float>) {
    if (in_place) {
      return strip.in_place(array.data, array.image.channels, plan.zeros.in<const float>(scratch),
                            visit);
    }
  }
  strip.read(array, channels, plan.strip.in<float>(scratch), plan.strip_pitch);
  strip.in_copy(plan.strip.in<const float>(scratch), plan.strip_pitch, visit);
}

GRADOPS_INLINE Index count_tiles(const TileVerdict* verdicts, const Strip& strip,
                                 TileMethod method) {
  Index count = 0;
  for (Index i = 0; i < strip.tiles(); ++i) count += verdicts[strip.tile + i].method == method;
  return count;
}

// Of all tiles, or with `verdicts` of those that the method gets.
template <class E>
void transform_source(const WinogradPlan& plan, Pixels<const E> source, Range tiles, Range depth,
                      const TileVerdict* verdicts, float* all_points, std::byte* scratch) {
  const auto to_points = transforms_of(plan.kind).source;
  const MatrixBatch& matrices = plan.source_points;
  for_each_strip(plan, tiles, [&](const Strip& strip) {
    if (verdicts && count_tiles(verdicts, strip, TileMethod::kWinograd) == 0) return;
    for_each_plain_tap(plan, depth, depth.size(), [&](Index tap, Range channels, Index place) {
      float* const points = all_points + place;
      read_tiles(plan, StripCells::of_source(plan, strip, tap), source.from(channels.begin),
                 channels.size(), plan.source_in_place, scratch,
                 [&](Index tile, const float* const* cells) {
                   if (verdicts && verdicts[tile].method != TileMethod::kWinograd) return;
                   const Index row = verdicts ? verdicts[tile].row : tile;
                   to_points(cells, channels.size(), points + row * matrices.pitch,
                             matrices.matrix_step);
                 });
    });
  });
}

// A few rows and columns of the weights, for each transformed tap, in L1.
struct WeightPatch {
  static constexpr Index kRows = 16, kColumns = 32;
  alignas(kVectorBytes) float taps[kMostTaps][kRows][kColumns];
  // Of each tap's first weight; kNoTap for one beyond the window.
  Index offsets[kMostTaps], count;
  static constexpr Index kNoTap = -1;

  Index to_next;  // from a weight to its like in the next patch

  // Calls visit(cells, row) for each row, and meanwhile fetches the next patch of `weights`.
  template <class E, class Visit>
  GRADOPS_INLINE void for_each_row(const WinogradPlan& plan, const E* weights, Index rows,
                                   Visit visit) {
    // Each row stands for two cache lines: its own, or those of two columns.
    const bool by_row = plan.column_step < plan.row_step;
    const Index step = by_row ? plan.row_step : 2 * plan.column_step;
    const Index to_second = by_row ? kColumns / 2 * plan.column_step : plan.column_step;
    for (Index row = 0; row < rows; ++row) {
      float* cells[kMostTaps];
      for (int tap = 0; tap < count; ++tap) {
        cells[tap] = taps[tap][row];
        const Index next = offsets[tap] + to_next + row * step;
        prefetch(address_of(weights, next)), prefetch(address_of(weights, next + to_second));
      }
      visit(cells, row);
    }
  }
};

// Calls visit(patch, rows, columns, place among the points) over a block of one group's weights.
template <class Visit>
GRADOPS_INLINE void for_each_patch(const WinogradPlan& plan, Index group, Range depth,
                                   Range columns, Visit visit) {
  WeightPatch patch;
  const WinogradAxis &outer = plan.axes[plan.outer], &width = plan.axes[kWidth];
  zero(patch.taps[0][0], outer.taps * width.taps * patch.kRows * patch.kColumns);
  for_each_plain_tap(plan, depth, patch.kRows, [&](Index tap, Range rows, Index place) {
    Index first = plan.first_weight + group * plan.group_step + rows.begin * plan.row_step;
    Index plain[kAxes];
    for (int i = kWidth; i >= 0; --i) {
      plain[i] = take_coordinate(tap, plan.axes[i].plain_taps);
      first += plain[i] * plan.tap_steps[i];
    }
    for (Index column = columns.begin; column < columns.end; column += patch.kColumns) {
      patch.count = 0;
      patch.to_next =
          column + patch.kColumns < columns.end
              ? patch.kColumns * plan.column_step
              : rows.size() * plan.row_step + (columns.begin - column) * plan.column_step;
      for (Index i = 0; i < outer.taps; ++i) {
        for (Index j = 0; j < width.taps; ++j) {
          const Index offset = first + column * plan.column_step +
                               i * outer.source_step * plan.tap_steps[plan.outer] +
                               j * width.source_step * plan.tap_steps[kWidth];
          const bool exists =
              outer.has_tap(plain[plan.outer], i) && width.has_tap(plain[kWidth], j);
          patch.offsets[patch.count++] = exists ? offset : patch.kNoTap;
        }
      }
      visit(patch, rows.size(), min(patch.kColumns, columns.end - column),
            place * plan.weight_points.pitch + column - columns.begin);
    }
  });
}

template <class E>
void transform_weights(const WinogradPlan& plan, const E* weights, Index group, Range depth,
                       Range columns, float* points) {
  const auto to_points = transforms_of(plan.kind).weights;
  const MatrixBatch& matrices = plan.weight_points;
  for_each_patch(
      plan, group, depth, columns, [&](WeightPatch& patch, Index rows, Index count, Index place) {
        for (Index tap = 0; tap < patch.count; ++tap) {
          if (patch.offsets[tap] == patch.kNoTap) {
            zero(patch.taps[tap][0], rows * patch.kColumns);
            continue;
          }
          copy_matrix<float, E>({patch.taps[tap][0], patch.kColumns, 1},
                                {weights + patch.offsets[tap], plan.row_step, plan.column_step},
                                rows, count);
        }
        patch.for_each_row(plan, weights, rows, [&](float* const* cells, Index row) {
          to_points(cells, count, points + place + row * matrices.pitch, matrices.matrix_step);
        });
      });
}

// Tasks, and the blocks that they make: group x block of columns x block of depth.
template <class E>
void pack_winograd(const WinogradPlan& plan, const void* weights, void* packed, Index task) {
  float* const points =
      static_cast<float*>(packed) + task * plan.weight_points.elements(plan.points);
  const Range depth = piece(take_coordinate(task, plan.depth_blocks), plan.depth_block, plan.depth);
  const Range columns =
      piece(take_coordinate(task, plan.column_blocks), plan.column_block, plan.columns);
  transform_weights(plan, static_cast<const E*>(weights), task, depth, columns, points);
}

// Multiplies point by point. An axis's last point is infinity, where a filter's value is its last
// tap. Short phases lack that tap, so that point is skipped if all of `depth` is of such phases.
inline void multiply_points(const WinogradPlan& plan, Range depth, const BatchedProduct& all) {
  int short_axes = kShortBoth;
  for (Index tap = depth.begin / plan.group_sources; tap * plan.group_sources < depth.end; ++tap) {
    short_axes &= plan.short_axes(tap);
  }
  if (short_axes == 0) return plan.gemm->multiply_batch(all);
  const Index height = plan.axes[plan.outer].points();
  const Index width = plan.axes[kWidth].points() - (short_axes & kShortWidth ? 1 : 0);
  for (Index column = 0; column < width; ++column) {
    BatchedProduct some = all;
    some.count = height - (short_axes & kShortOuter ? 1 : 0);
    some.a.data += some.a.layout.elements(column * height);
    some.b.data += some.b.layout.elements(column * height);
    some.c.data += some.c.layout.elements(column * height);
    plan.gemm->multiply_batch(some);
  }
}

// Writes a block's results, and marks in `deferred` those that the direct method must make.
template <class E>
void write_results(const WinogradPlan& plan, Pixels<E> result, Range tiles, Index columns,
                   TileEpilogue<float> epilogue, std::uint8_t* deferred, std::byte* scratch) {
  const auto to_results = transforms_of(plan.kind).results;
  const MatrixBatch& matrices = plan.result_points;
  TileVerdict* const verdicts = plan.verdicts.in<TileVerdict>(scratch);
  float* const copy = plan.strip.in<float>(scratch);
  const Index tile_cells = plan.axes[plan.outer].tile * plan.axes[kWidth].tile;
  const auto write_tile = [&](Index tile, float* const* cells) {
    TileVerdict& verdict = verdicts[tile];
    if (verdict.method == TileMethod::kWinograd &&
        !to_results(cells, columns, plan.results.in<float>(scratch) + verdict.row * matrices.pitch,
                    matrices.matrix_step, epilogue, plan.magnitudes.in<float>(scratch),
                    verdict.least_peak / plan.error_scale)) {
      verdict.method = TileMethod::kDirect;
    }
    for (Index cell = 0; verdict.blank_cells != 0 && cell < tile_cells; ++cell) {
      for (Index c = 0; verdict.blank_cells >> cell & 1 && c < columns; c += kLanes<float>) {
        store(cells[cell] + c, epilogue.across(c).of_nothing());
      }
    }
  };
  const auto write_strip = [&](const StripCells& cells) {
    if constexpr (std::is_same_v<E, float>) {
      if (plan.result_in_place) {
        return cells.in_place(result.data, result.image.channels, copy, write_tile);
      }
    }
    cells.in_copy(copy, plan.strip_pitch, write_tile);
    cells.write(result, columns, copy, plan.strip_pitch);
  };
  for_each_strip(plan, tiles, [&](const Strip& strip) {
    const StripCells cells = StripCells::of_results(plan, strip);
    if (count_tiles(verdicts, strip, TileMethod::kDirect) < strip.tiles()) write_strip(cells);
    for (Index tile = strip.tile; tile < strip.tile + strip.tiles(); ++tile) {
      if (verdicts[tile].method != TileMethod::kDirect) continue;
      // The tasks of other columns may mark the same pixels.
      cells.for_each_result(tile, [&](Index, Index, Index pixel) {
        __atomic_store_n(deferred + pixel, 1, __ATOMIC_RELAXED);
      });
    }
  });
}

// Those of a block of tiles, counted through all groups.
GRADOPS_INLINE float* shared_points(const WinogradPlan& plan, std::byte* shared, Index block) {
  return reinterpret_cast<float*>(shared) + block * plan.shared_block;
}

GRADOPS_INLINE TileVerdict* shared_verdicts(const WinogradPlan& plan, float* points) {
  return reinterpret_cast<TileVerdict*>(points + plan.shared_sources());
}

// Screens and transforms a few tiles of a block. Each keeps its own row, whatever its verdict.
template <class E>
void share_points(const WinogradPlan& plan, const PassArrays& arrays, Index task,
                  std::byte* scratch) {
  const Index part = take_coordinate(task, ceil_div(plan.tile_block, plan.shared_tiles));
  float* const points = shared_points(plan, arrays.shared, task);
  const Range block = piece(take_coordinate(task, plan.tile_blocks), plan.tile_block, plan.tiles);
  const Range rows = piece(part, plan.shared_tiles, block.size());
  if (rows.begin >= block.size()) return;
  const Range tiles{block.begin + rows.begin, block.begin + rows.end};
  const auto source = Pixels{arrays.source.of<E>(0), plan.source}.from(task * plan.group_sources);
  TileVerdict* const verdicts = shared_verdicts(plan, points) + rows.begin;
  zero(plan.zeros.in<float>(scratch), plan.strip_pitch);
  screen_tiles(plan, source, tiles, verdicts, scratch);
  for (Index i = 0; i < rows.size(); ++i) verdicts[i].row = rows.begin + i;
  for (Index i = 0; i < plan.depth_blocks; ++i) {
    transform_source(plan, source, tiles, piece(i, plan.depth_block, plan.depth), verdicts,
                     points + i * plan.source_points.elements(plan.points), scratch);
  }
}

// As screen_tiles, from shared verdicts. A task changes some, so it needs a copy.
GRADOPS_INLINE Index copy_verdicts(const TileVerdict* from, Index tiles, TileVerdict* to) {
  Index rows = 0;
  for (Index i = 0; i < tiles; ++i) {
    to[i] = from[i];
    if (to[i].method == TileMethod::kWinograd) rows = i + 1;
  }
  return rows;
}

template <class E>
void winograd(const WinogradPlan& plan, const PassArrays& arrays, Index task, std::byte* scratch) {
  const Index column_block = take_coordinate(task, plan.column_blocks);
  const Range columns = piece(column_block, plan.column_block, plan.columns);
  float* const shared = plan.shares_points ? shared_points(plan, arrays.shared, task) : nullptr;
  const Range tiles = piece(take_coordinate(task, plan.tile_blocks), plan.tile_block, plan.tiles);
  const Index group = take_coordinate(task, plan.groups), problem = task;
  const Index channel = group * plan.columns + columns.begin;
  zero(plan.zeros.in<float>(scratch), plan.strip_pitch);
  float* const magnitudes = plan.magnitudes.in<float>(scratch);
  convert_padded(magnitudes, arrays.filter_magnitudes.of<float>(problem) + channel, columns.size());

  const auto source =
      Pixels{arrays.source.of<E>(problem), plan.source}.from(group * plan.group_sources);
  TileVerdict* const verdicts = plan.verdicts.in<TileVerdict>(scratch);
  const bool designed = magnitudes[0] == 0;
  for (Index i = 0; designed && i < tiles.size(); ++i) verdicts[i] = {TileMethod::kDirect};
  const Index rows = designed ? 0
                     : shared ? copy_verdicts(shared_verdicts(plan, shared), tiles.size(), verdicts)
                              : screen_tiles(plan, source, tiles, verdicts, scratch);
  for (Index block = 0; block < plan.depth_blocks && rows > 0; ++block) {
    const Range depth = piece(block, plan.depth_block, plan.depth);
    const float* weights = plan.weights.in<float>(scratch);
    if (plan.packs_weights) {
      const Index index = (group * plan.column_blocks + column_block) * plan.depth_blocks + block;
      weights =
          arrays.weights.of<float>(problem) + index * plan.weight_points.elements(plan.points);
    } else {
      transform_weights(plan, arrays.weights.of<E>(problem), group, depth, columns,
                        plan.weights.in<float>(scratch));
    }
    float* const sources = shared ? shared + block * plan.source_points.elements(plan.points)
                                  : plan.sources.in<float>(scratch);
    if (!shared) transform_source(plan, source, tiles, depth, verdicts, sources, scratch);
    multiply_points(plan, depth,
                    {.a = {sources, plan.source_points},
                     .b = {weights, plan.weight_points},
                     .c = {plan.results.in<float>(scratch), plan.result_points},
                     .count = plan.points,
                     .rows = rows,
                     .depth = depth.size(),
                     .columns = columns.size(),
                     .transposes_a = false,
                     .adds = block > 0});
  }
  write_results(plan, Pixels{arrays.result.of<E>(problem), plan.result}.from(channel), tiles,
                columns.size(), TileEpilogue<float>(arrays.epilogue<float>(problem)).from(channel),
                arrays.deferred.of<std::uint8_t>(problem) + group * plan.result_pixels, scratch);
}

// Transforms one block of x, or from `depth_blocks` on one of dy, for the weight gradient.
template <class E>
void transform_block(const WinogradPlan& plan, const WeightGradArrays& arrays, Index problem,
                     Index group, Range tiles, Index block, float* points, std::byte* scratch) {
  if (block < plan.depth_blocks) {
    const auto x = Pixels{arrays.x.of<E>(problem), plan.source}.from(group * plan.group_sources);
    const Range depth = piece(block, plan.depth_block, plan.depth);
    return transform_source(plan, x, tiles, depth, nullptr, points, scratch);
  }
  const Range columns = piece(block - plan.depth_blocks, plan.column_block, plan.columns);
  const auto dy =
      Pixels{arrays.dy.of<E>(problem), plan.result}.from(group * plan.columns + columns.begin);
  const auto spread = transforms_of(plan.kind).spread;
  const MatrixBatch& matrices = plan.result_points;
  for_each_strip(plan, tiles, [&](const Strip& strip) {
    read_tiles(plan, StripCells::of_results(plan, strip), dy, columns.size(), plan.result_in_place,
               scratch, [&](Index tile, const float* const* cells) {
                 spread(cells, columns.size(), points + tile * matrices.pitch,
                        matrices.matrix_step);
               });
  });
}

GRADOPS_INLINE float* shared_block(const WinogradPlan& plan, float* points, Index block) {
  const Index of_x = min(block, plan.depth_blocks);
  return points + of_x * plan.source_points.elements(plan.points) +
         (block - of_x) * plan.result_points.elements(plan.points);
}

template <class E>
void share_grad_points(const WinogradPlan& plan, const WeightGradArrays& arrays, Index task,
                       std::byte* scratch) {
  const Index block = take_coordinate(task, plan.depth_blocks + plan.column_blocks);
  float* const points = shared_block(plan, shared_points(plan, arrays.shared, task), block);
  const Range tiles = piece(take_coordinate(task, plan.tile_blocks), plan.tile_block, plan.tiles);
  zero(plan.zeros.in<float>(scratch), plan.strip_pitch);
  transform_block<E>(plan, arrays, 0, task, tiles, block, points, scratch);
}

template <class E>
void winograd_grad(const WinogradPlan& plan, const WeightGradArrays& arrays, Index task,
                   std::byte* scratch) {
  std::int32_t& largest_term = arrays.largest_terms[task];
  const Index column_block = take_coordinate(task, plan.column_blocks);
  const Index depth_block = take_coordinate(task, plan.depth_blocks);
  const Range columns = piece(column_block, plan.column_block, plan.columns);
  const Range depth = piece(depth_block, plan.depth_block, plan.depth);
  const Index group = take_coordinate(task, plan.groups);
  const Index slice = take_coordinate(task, plan.slices.count), problem = task;
  const Transforms& transforms = transforms_of(plan.kind);
  float* const sums = plan.weights.in<float>(scratch);
  zero(plan.zeros.in<float>(scratch), plan.strip_pitch);

  const Range blocks = plan.slices.tiles_of(slice);
  for (Index block = blocks.begin; block < blocks.end; ++block) {
    const Range tiles = piece(block, plan.tile_block, plan.tiles);
    const auto points_of = [&](Index own, Region region) {
      if (plan.shares_points) {
        const Index number = group * plan.tile_blocks + block;
        return shared_block(plan, shared_points(plan, arrays.shared, number), own);
      }
      transform_block<E>(plan, arrays, problem, group, tiles, own, region.in<float>(scratch),
                         scratch);
      return region.in<float>(scratch);
    };
    multiply_points(
        plan, depth,
        {.a = {points_of(depth_block, plan.sources), plan.source_points},
         .b = {points_of(plan.depth_blocks + column_block, plan.results), plan.result_points},
         .c = {sums, plan.weight_points},
         .count = plan.points,
         .rows = depth.size(),
         .depth = tiles.size(),
         .columns = columns.size(),
         .transposes_a = true,
         .adds = block > blocks.begin});
  }

  Ints<float> largest{};
  for_each_patch(
      plan, group, depth, columns, [&](WeightPatch& patch, Index rows, Index count, Index place) {
        patch.for_each_row(
            plan, static_cast<const E*>(arrays.dw.data), rows, [&](float* const* cells, Index row) {
              transforms.gradient(cells, count, sums + place + row * plan.weight_points.pitch,
                                  plan.weight_points.matrix_step, largest);
            });
        for (Index tap = 0; tap < patch.count; ++tap) {
          if (patch.offsets[tap] == patch.kNoTap) continue;
          const GradientSlice<E> dw{arrays.dw, plan.slices.count, problem, slice};
          dw.write(patch.offsets[tap], plan.row_step, plan.column_step, patch.taps[tap][0],
                   patch.kColumns, rows, count);
        }
      });
  for (int i = 0; i < kLanes<float>; ++i) largest_term = max(largest_term, largest[i]);
}

// The method never serves float64, so none of it is compiled for that.
template <class E>
using Narrow = std::conditional_t<sizeof(E) == 8, float, E>;

template <class E>
constexpr WinogradKernels kWinogradKernels = {
    summarize_filters<Narrow<E>>, pack_winograd<Narrow<E>>, winograd<Narrow<E>>,
    share_points<Narrow<E>>,      winograd_grad<Narrow<E>>, share_grad_points<Narrow<E>>};

}  // namespace gradops::GRADOPS_ISA

GRADOPS_DEFINE_KERNELS(WinogradKernels, kWinogradKernels)
