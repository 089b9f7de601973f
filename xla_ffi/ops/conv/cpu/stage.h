// Stages a tile's source, and moves its other arrays to and from scratch.
#pragma once

#include "cpu/simd/copy.h"
#include "cpu/simd/prefetch.h"
#include "ops/conv/cpu/pixels.h"

namespace gradops::GRADOPS_ISA {

// Calls visit(first slot, count) for the slots that no copy fills.
template <class Visit>
GRADOPS_INLINE void for_each_padding(List<Copy> copies, Index slots, Visit visit) {
  Index slot = 0;
  for (const Copy& copy : copies) {
    visit(slot, copy.slot - slot);
    slot = copy.slot + copy.count;
  }
  visit(slot, slots - slot);
}

template <class T>
void zero_padding(List<Copy> copies, Index slots, Index pitch, T* staged) {
  for_each_padding(copies, slots,
                   [&](Index slot, Index count) { zero(staged + slot * pitch, count * pitch); });
}

// Stages `channels` channels of a tile as the left factor of a product, with slots `pitch` apart.
template <class E>
const void* stage(const Gemm& gemm, const Tiling& tiling, const Box& box, Pixels<const E> source,
                  Index channels, Index pitch, const TileRegions& regions, std::byte* scratch) {
  std::byte* const staged = regions.staged.in<std::byte>(scratch);
  const Index bytes = element_bytes(gemm.packed);
  const List<Copy> copies = list_copies(tiling, box, regions.copies.in<Copy>(scratch));
  const auto clear = [&](Index slot, Index count) {
    fill_bits<std::uint16_t>(reinterpret_cast<std::uint16_t*>(staged + slot * pitch * bytes), 0,
                             count * pitch * bytes / 2);
  };
  // An odd channel out needs a partner of zeros in every slot.
  channels % gemm.terms_per_step == 0 ? for_each_padding(copies, tiling.slots, clear)
                                      : clear(0, tiling.slots);
  const Index step = tiling.axes[kWidth].segment_step;
  for (Index c = 0, block = source.channel_block(channels); c < channels; c += block) {
    for (const Copy& copy : copies) {
      const auto pack = [&](Matrix<const E> part, Index done, Index count) {
        gemm.pack_a(staged + ((copy.slot + done) * pitch + c) * bytes, pitch, part.data,
                    part.row_step, part.column_step, count, min(block, channels - c));
      };
      source.from(c).for_each_part({copy.pixel, copy.count, step}, pack);
    }
  }
  return staged;
}

// Calls visit(pixels, positions before) for the rows, of which those that follow on are joined.
template <class Visit>
GRADOPS_INLINE void for_each_pixel_run(const Rows& rows, Index step, Visit visit) {
  for (Index first = 0, end; first < rows.rows.size; first = end) {
    for (end = first + 1; step == 1 && end < rows.rows.size &&
                          rows.rows[end].pixel == rows.rows[end - 1].pixel + rows.width;)
      ++end;
    visit(PixelRun{rows.rows[first].pixel, (end - first) * rows.width, step}, first * rows.width);
  }
}

// Packs some columns of a tile of dy: whole vectors for each position, one after another.
template <class E>
void pack_positions(Pixels<const E> dy, const Rows& rows, Index columns, Sum<E>* packed) {
  const Index width = round_up(columns, kLanes<E>);
  if (columns < width) zero(packed, rows.rows.size * rows.width * width);
  for_each_pixel_run(rows, 1, [&](PixelRun run, Index before) {
    dy.read(run, columns, packed + before * width, width);
  });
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
void fill_gaps(const Tiling& tiling, const Box& box, Pixels<E> result,
               TileEpilogue<Sum<E>> epilogue, Range columns) {
  if (!tiling.has_gaps) return;
  const auto& axes = tiling.axes;
  for_each_row(
      result_box(tiling, box), axes[1].result_size, axes[2].result_size, axes[3].result_size,
      [&](Range pixels) {
        result.from(columns.begin).fill(pixels, columns.size(), epilogue.from(columns.begin));
      });
}

// One slice of a weight gradient: the result itself, or one of its partial sums.
template <class E>
struct GradientSlice {
  const Result& dw;
  Index slices, problem, slice;

  void write(Index offset, Index row_step, Index column_step, const Sum<E>* sums, Index pitch,
             Index rows, Index columns) const {
    const auto to = [&]<class To>(To* first) {
      copy_matrix<To, Sum<E>>({first + offset, row_step, column_step}, {sums, pitch, 1}, rows,
                              columns);
    };
    slices == 1 ? to(dw.of<E>(problem)) : to(dw.of<Sum<E>>(problem * slices + slice));
  }

  GRADOPS_INLINE void write_one(Index offset, Sum<E> sum) const {
    slices == 1 ? store_one(dw.of<E>(problem) + offset, sum)
                : store_one(dw.of<Sum<E>>(problem * slices + slice) + offset, sum);
  }
};

}  // namespace gradops::GRADOPS_ISA
