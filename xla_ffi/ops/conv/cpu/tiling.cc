#include "ops/conv/cpu/tiling.h"

namespace gradops {
namespace {

void add_copies(const Tiling& tiling, const Box& box, int index, Index slot, Index pixel,
                Copy*& out) {
  const TiledAxis& axis = tiling.axes[index];
  const Index step = axis.segment_step;
  slot *= axis.slots;
  pixel *= axis.source_size;
  for (const Segment& segment : axis.segments) {
    const Index first = box.axes[index].begin * axis.source_step + segment.offset;
    const Index last = first + (segment.length - 1) * step;
    const Index begin = first >= 0 ? 0 : ceil_div(-first, step);
    const Index end =
        last < axis.source_size ? segment.length : ceil_div(axis.source_size - first, step);
    const auto add = [&](Index i, Index cell, Index count) {
      if (index == kWidth) {
        if (count > 0) *out++ = {slot + i, pixel + cell, count};
        return;
      }
      for (Index j = 0; j < count; ++j)
        add_copies(tiling, box, index + 1, slot + i + j, pixel + cell + j * step, out);
    };
    // Padding that copies cells goes one at a time, as far as any position reads it.
    const auto add_padding = [&](Index from, Index to) {
      const Index furthest = (axis.positions - 1) * axis.source_step + axis.most_offset;
      for (Index i = from;
           axis.mode != PaddingMode::kConstant && i < to && first + i * step <= furthest; ++i) {
        add(i, copied_cell(axis.mode, first + i * step, axis.source_size), 1);
      }
    };
    add_padding(0, min(begin, segment.length));
    add(begin, first + begin * step, end - begin);
    add_padding(max(begin, end), segment.length);
    slot += segment.length;
  }
}

void add_rows(const Tiling& tiling, const Box& box, const Phase& phase, int index, Row row,
              Row*& out) {
  const TiledAxis& axis = tiling.axes[index];
  const Range range = box.axes[index];
  const Index slot = row.slot * axis.slots + (tiling.in_place ? range.begin * axis.slot_step : 0);
  const Index pixel = row.pixel * axis.result_size + phase.first[index];
  if (index == kWidth) {
    *out++ = {slot, pixel + range.begin * axis.result_step};
    return;
  }
  for (Index q = range.begin; q < range.end; ++q) {
    const Row inner{slot + (q - range.begin) * axis.slot_step, pixel + q * axis.result_step};
    add_rows(tiling, box, phase, index + 1, inner, out);
  }
}

Range pixel_range(const Tiling& tiling, Index TiledAxis::* size, const Box& box, Index wanted) {
  Range pixels{0, 0};
  for (int i = 0; i < kAxes; ++i) {
    pixels = {pixels.begin * tiling.axes[i].*size + box.axes[i].begin,
              pixels.end * tiling.axes[i].*size + box.axes[i].end - 1};
  }
  ++pixels.end;
  return wanted > 0 && 2 * pixels.size() <= 3 * wanted ? pixels : Range{0, 0};
}

}  // namespace

Box tile_box(const Tiling& tiling, Index tile) {
  Box box;
  for (int i = kWidth; i >= 0; --i) {
    const TiledAxis& axis = tiling.axes[i];
    box.axes[i] = piece(take_coordinate(tile, axis.tiles), axis.tile, axis.positions);
  }
  return box;
}

List<Copy> list_copies(const Tiling& tiling, const Box& box, Copy* storage) {
  Copy* out = storage;
  add_copies(tiling, box, 0, 0, 0, out);
  return {storage, out - storage};
}

Rows list_rows(const Tiling& tiling, const Box& box, const Phase& phase, Row* storage) {
  Box present = box;
  for (int i = 0; i < kAxes; ++i) {
    const TiledAxis& axis = tiling.axes[i];
    Range& range = present.axes[i];
    // Only the very last position can be missing from a phase.
    if (phase.first[i] + (range.end - 1) * axis.result_step >= axis.result_size) --range.end;
  }
  Row* out = storage;
  if (present.size() > 0) add_rows(tiling, present, phase, 0, {0, 0}, out);
  return {{storage, out - storage}, present.axes[kWidth].size()};
}

Range source_range(const Tiling& tiling, const Box& box) {
  Box source;
  for (int i = 0; i < kAxes; ++i) {
    const TiledAxis& axis = tiling.axes[i];
    const Index first = box.axes[i].begin * axis.source_step + axis.least_offset;
    const Index last = (box.axes[i].end - 1) * axis.source_step + axis.most_offset;
    source.axes[i] = {clamp(first, 0, axis.source_size), clamp(last + 1, 0, axis.source_size)};
  }
  return pixel_range(tiling, &TiledAxis::source_size, source,
                     min(source.size(), box.size() * tiling.tap_slots.size));
}

Range result_range(const Tiling& tiling, const Box& box) {
  const Box result = result_box(tiling, box);
  return pixel_range(tiling, &TiledAxis::result_size, result, result.size());
}

Box result_box(const Tiling& tiling, const Box& box) {
  Box result;
  for (int i = 0; i < kAxes; ++i) {
    const TiledAxis& axis = tiling.axes[i];
    result.axes[i] = {box.axes[i].begin * axis.result_step,
                      min(box.axes[i].end * axis.result_step, axis.result_size)};
  }
  return result;
}

}  // namespace gradops
