// Finds the pixels of Winograd's tiles: in the array itself, or in a copy of a strip of it.
#pragma once

#include "ops/conv/cpu/pixels.h"
#include "ops/conv/cpu/winograd/plan.h"

namespace gradops::GRADOPS_ISA {

// Neighbouring tiles along the width: whole periods, or some of the residues of one period.
struct Strip {
  Index first[kAxes];  // position
  Index periods, residues;
  Index tile;  // the first one's place in its block
  GRADOPS_INLINE Index tiles() const { return periods * residues; }
};

template <class Visit>
GRADOPS_INLINE void for_each_strip(const WinogradPlan& plan, Range tiles, Visit visit) {
  const WinogradAxis& width = plan.axes[kWidth];
  for (Index tile = tiles.begin; tile < tiles.end;) {
    Strip strip;
    Index rest = tile;
    const Index column = take_coordinate(rest, width.tiles), period = width.interleaving();
    strip.first[kWidth] = width.first_position(column);
    for (int i = kWidth - 1; i >= 0; --i) {
      strip.first[i] = plan.axes[i].first_position(take_coordinate(rest, plan.axes[i].tiles));
    }
    const Index left = min(min(width.tiles - column, tiles.end - tile), plan.strip_tiles);
    strip.residues = min(left, period - modulo(column, period));
    strip.periods = strip.residues == period ? floor_div(left, period) : 1;
    strip.tile = tile - tiles.begin;
    visit(strip);
    tile += strip.tiles();
  }
}

// The source or result pixels of a strip, as a grid of rows and slots.
class StripCells {
 public:
  // `plain_tap` counts the taps along the plain axes, row-major.
  static StripCells of_source(const WinogradPlan& plan, const Strip& strip, Index plain_tap) {
    Index first[kAxes];
    for (int i = kWidth; i >= 0; --i) {
      const WinogradAxis& axis = plan.axes[i];
      const Index tap = axis.plain_taps == 1 ? 0 : take_coordinate(plain_tap, axis.plain_taps);
      first[i] = strip.first[i] * axis.source_step + axis.offset + tap * axis.dilation;
    }
    return {plan, strip, first, true};
  }
  static StripCells of_results(const WinogradPlan& plan, const Strip& strip) {
    Index first[kAxes];
    for (int i = 0; i < kAxes; ++i) {
      first[i] = strip.first[i] * plan.axes[i].result_step + plan.axes[i].first_result;
    }
    return {plan, strip, first, false};
  }

  // Calls visit(tile, cells) for each tile. A cell outside the array is `outside`.
  template <class T, class Visit>
  GRADOPS_INLINE void in_place(T* array, Index channels, T* outside, Visit visit) const {
    for_each_tile<T>(width_.dilation, visit, [&](Index row, Index column) {
      column = first_ + column * step_;
      if (pads_with_copies_ && (column < 0 || column >= end_) && column < width_.source_end &&
          row_pixels_[row] >= 0) {
        return array + (row_pixels_[row] + copied_column(column)) * channels;
      }
      const bool inside = row_pixels_[row] >= 0 && 0 <= column && column < end_;
      return inside ? array + (row_pixels_[row] + column) * channels : outside;
    });
  }

  template <class T, class Visit>
  GRADOPS_INLINE void in_copy(T* copy, Index pitch, Visit visit) const {
    for_each_tile<T>(strip_.residues, visit, [&, slots = slots()](Index row, Index slot) {
      return copy + (row * slots + slot) * pitch;
    });
  }

  template <class E>
  void read(Pixels<const E> array, Index channels, float* copy, Index pitch) const {
    Index filled = 0;
    const auto zero_up_to = [&](Index slot) {
      zero_pixels(copy + filled * pitch, pitch, slot - filled, round_up(channels, kLanes<E>));
    };
    for_each_run([&](Index slot, PixelRun run) {
      zero_up_to(slot);
      filled = slot + run.count;
    });
    zero_up_to(rows_ * slots());
    for (Index c = 0, block = array.channel_block(channels); c < channels; c += block) {
      for_each_run([&](Index slot, PixelRun run) {
        array.from(c).read(run, min(block, channels - c), copy + slot * pitch + c, pitch);
      });
    }
  }

  template <class E>
  void write(Pixels<E> array, Index channels, const float* copy, Index pitch) const {
    for (Index c = 0, block = array.channel_block(channels); c < channels; c += block) {
      for_each_run([&](Index slot, PixelRun run) {
        array.from(c).write(run, min(block, channels - c), copy + slot * pitch + c, pitch);
      });
    }
  }

  // Calls visit(slot, pixels) for the pixels inside the array, by ascending slot.
  template <class Visit>
  GRADOPS_INLINE void for_each_run(Visit visit) const {
    const bool whole = strip_.residues == width_.interleaving();
    const Index runs = whole ? 1 : steps(), length = whole ? slots() : strip_.residues;
    for (Index row = 0; row < rows_; ++row) {
      for (Index i = 0; i < runs && row_pixels_[row] >= 0; ++i) {
        const Index first = first_ + i * width_.dilation;
        // A step is 1 or 2.
        const Range inside{max(-first + step_ - 1, 0) >> (step_ - 1),
                           min(length, (end_ - first + step_ - 1) >> (step_ - 1))};
        const Index slot = row * slots() + i * length;
        const auto visit_padding = [&](Index from, Index to) {
          for (; pads_with_copies_ && from < to && first + from * step_ < width_.source_end;
               ++from) {
            visit(slot + from, PixelRun{row_pixels_[row] + copied_column(first + from * step_), 1});
          }
        };
        visit_padding(0, min(inside.begin, length));
        if (inside.size() > 0) {
          visit(slot + inside.begin,
                PixelRun{row_pixels_[row] + first + inside.begin * step_, inside.size(), step_});
        }
        visit_padding(max(inside.begin, inside.end), length);
      }
    }
  }

  // Calls visit(row, column, pixel) for the results of a tile that are inside the array.
  template <class Visit>
  GRADOPS_INLINE void for_each_result(Index tile, Visit visit) const {
    Index period = tile - strip_.tile;
    const Index residue = take_coordinate(period, strip_.residues);
    const Index step = width_.interleaving() * step_;
    const Index first = first_ + period * width_.tile * step + residue;
    for (Index row = 0; row < rows_ && row_pixels_[row] >= 0; ++row) {
      for (Index i = 0; i < columns_ && first + i * step < end_; ++i) {
        visit(row, i, row_pixels_[row] + first + i * step);
      }
    }
  }

 private:
  StripCells(const WinogradPlan& plan, const Strip& strip, const Index* first, bool source)
      : strip_(strip),
        width_(plan.axes[kWidth]),
        rows_(source ? plan.axes[plan.outer].points() : plan.axes[plan.outer].tile),
        columns_(source ? width_.points() : width_.tile),
        first_(first[kWidth]),
        step_(source ? width_.source_step : width_.result_step),
        end_(source ? min(width_.source_end, width_.source_size) : width_.result_size),
        pads_with_copies_(source && width_.mode != PaddingMode::kConstant) {
    for (Index row = 0; row < rows_; ++row) {
      Index pixel = 0;
      for (int i = 0; i < kWidth && pixel >= 0; ++i) {
        const WinogradAxis& axis = plan.axes[i];
        const Index step = axis.dilation * (source ? axis.source_step : axis.result_step);
        Index at = first[i] + (i == plan.outer ? row * step : 0);
        const bool inside =
            (0 <= at || pads_with_copies_) && at < (source ? axis.source_end : axis.result_size);
        if (pads_with_copies_) at = copied_cell(axis.mode, at, axis.source_size);
        pixel = inside ? pixel * (source ? axis.source_size : axis.result_size) + at : -1;
      }
      row_pixels_[row] =
          pixel < 0 ? -1 : pixel * (source ? width_.source_size : width_.result_size);
    }
  }

  Index copied_column(Index column) const {
    return copied_cell(width_.mode, column, width_.source_size);
  }
  Index steps() const { return (strip_.periods - 1) * width_.tile + columns_; }
  Index slots() const { return steps() * strip_.residues; }

  // The cells of a tile are `spacing` places apart, and cell(row, place) finds one.
  template <class T, class Visit, class Cell>
  GRADOPS_INLINE void for_each_tile(Index spacing, Visit visit, Cell cell) const {
    if (width_.tile == 1) spacing = 1;
    T* cells[kMostPoints];
    for (Index period = 0, tile = strip_.tile; period < strip_.periods; ++period) {
      for (Index residue = 0; residue < strip_.residues; ++residue, ++tile) {
        for (Index row = 0; row < rows_; ++row) {
          for (Index i = 0; i < columns_; ++i) {
            cells[row * columns_ + i] = cell(row, (period * width_.tile + i) * spacing + residue);
          }
        }
        visit(tile, cells);
      }
    }
  }

  const Strip& strip_;
  const WinogradAxis& width_;
  const Index rows_, columns_, first_, step_, end_;
  const bool pads_with_copies_;
  Index row_pixels_[kMostAxisPoints];  // the first pixel of each row, or -1 outside the array
};

}  // namespace gradops::GRADOPS_ISA
