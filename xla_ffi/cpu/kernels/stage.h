// Moves tiles between arrays and scratch.
#pragma once

#include "cpu/conv_plans.h"
#include "cpu/kernels/convert.h"

namespace gradops::GRADOPS_ISA {

// Zeroes the slots that no copy fills.
template <class T>
void zero_padding(List<Copy> copies, Index slots, Index pitch, T* staged) {
  Index slot = 0;
  for (const Copy& copy : copies) {
    zero(staged + slot * pitch, (copy.slot - slot) * pitch);
    slot = copy.slot + copy.count;
  }
  zero(staged + slot * pitch, (slots - slot) * pitch);
}

// Stages `channels` channels of a tile, with slots `pitch` apart.
template <class E>
Sum<E>* stage(const Tiling& tiling, const Box& box, const E* source, Index source_channels,
              Index channels, Index pitch, const TileRegions& regions, std::byte* scratch) {
  Sum<E>* const staged = regions.staged.in<Sum<E>>(scratch);
  const List<Copy> copies = list_copies(tiling, box, regions.copies.in<Copy>(scratch));
  zero_padding(copies, tiling.slots, pitch, staged);
  const Index step = tiling.axes[kWidth].segment_step * source_channels;
  for (const Copy& copy : copies) {
    convert_pixels(staged + copy.slot * pitch, pitch, source + copy.pixel * source_channels, step,
                   copy.count, channels);
  }
  return staged;
}

// Stages some columns of a tile of dy: whole vectors for each position, one after another.
template <class E>
void pack_positions(const E* dy, Index channels, const Rows& rows, Index columns, Sum<E>* packed) {
  const Index width = round_up(columns, kLanes<E>);
  if (columns < width) zero(packed, rows.rows.size * rows.width * width);
  for (const Row& row : rows.rows) {
    convert_pixels(packed, width, dy + row.pixel * channels, channels, rows.width, columns);
    packed += rows.width * width;
  }
}

// Sets `count` channels of some pixels to the bias, or to zero if that is null.
template <class E>
void fill_pixels(E* result, const E* bias, Range pixels, Index channels, Index count) {
  result += pixels.begin * channels;
  if (bias) return convert_pixels(result, channels, bias, 0, pixels.size(), count);
  zero_pixels(result, channels, pixels.size(), count);
}

template <class E>
void fill(void* result, const void* bias, Range pixels, Index channels) {
  fill_pixels(static_cast<E*>(result), static_cast<const E*>(bias), pixels, channels, channels);
}

// Calls visit(pixels) for each row of a box in an array of the given sizes.
template <class Visit>
GRADOPS_INLINE void for_each_row(const Box& box, Index depth, Index height, Index width,
                                 Visit visit) {
  for (Index n = box.axes[0].begin; n < box.axes[0].end; ++n) {
    for (Index d = box.axes[1].begin; d < box.axes[1].end; ++d) {
      for (Index h = box.axes[2].begin; h < box.axes[2].end; ++h) {
        const Index row = ((n * depth + d) * height + h) * width;
        visit(Range{row + box.axes[kWidth].begin, row + box.axes[kWidth].end});
      }
    }
  }
}

// Gives the results that no tap reaches their value, by filling the whole tile before the phases
// overwrite their part.
template <class E>
void fill_gaps(const Tiling& tiling, const Box& box, E* result, const E* bias, Index channels,
               Range columns) {
  if (!tiling.has_gaps) return;
  const auto& axes = tiling.axes;
  for_each_row(result_box(tiling, box), axes[1].result_size, axes[2].result_size,
               axes[3].result_size, [&](Range pixels) {
                 fill_pixels(result + columns.begin, bias ? bias + columns.begin : nullptr, pixels,
                             channels, columns.size());
               });
}

// Writes part of one slice of a weight gradient, to the result or to the partial sums.
template <class E>
GRADOPS_INLINE void write_slice(const Result& dw, const Slices& slices, Index problem, Index slice,
                                Index offset, const Sum<E>* sums, Index count) {
  if (slices.count == 1) {
    convert(dw.of<E>(problem) + offset, sums, count);
  } else {
    convert(dw.of<Sum<E>>(problem * slices.count + slice) + offset, sums, count);
  }
}

}  // namespace gradops::GRADOPS_ISA
