#include "ops/conv/cpu/tiler.h"

#include <algorithm>
#include <tuple>

namespace gradops {
namespace {

// Neighbouring axes that the window leaves alone act as one, so 1x1 layers get long rows.
Window merge_identity_axes(Window window) {
  for (int i = 0; i < kWidth; ++i) {
    Axis &outer = window.axes[i], &inner = window.axes[i + 1];
    if (!is_identity(outer) || !is_identity(inner)) continue;
    inner.input = inner.output = outer.input * inner.input;
    outer = {};
  }
  return window;
}

auto by_remainder(Index step) {
  return [step](Index a, Index b) {
    return step == 1 ? a < b : std::pair(modulo(a, step), a) < std::pair(modulo(b, step), b);
  };
}

}  // namespace

Tiler::Tiler(const Window& window, ConvPass pass) {
  const Window merged = merge_identity_axes(window);
  for (int i = 0; i < kAxes; ++i) {
    window_[i] = merged.axes[i].window;
    find_taps(merged.axes[i], pass, axes_[i]);
  }
}

void Tiler::find_taps(const Axis& axis, ConvPass pass, AxisTaps& out) {
  const bool transposed = pass == ConvPass::kInputGrad;
  TiledAxis& tiled = out.tiled = {};
  tiled.source_size = transposed ? axis.output : axis.input;
  tiled.result_size = transposed ? axis.input : axis.output;
  tiled.mode = axis.mode;
  tiled.source_step = transposed ? 1 : axis.stride;
  tiled.result_step = transposed ? axis.stride : 1;
  tiled.positions = ceil_div(tiled.result_size, tiled.result_step);

  for (Index j = 0; j < axis.window; ++j) {
    const Index reach = j * axis.dilation - axis.low;
    const Tap tap = transposed ? Tap{modulo(reach, axis.stride), -floor_div(reach, axis.stride), j}
                               : Tap{0, reach, j};
    if (tap.phase >= tiled.result_size) continue;
    out.taps.push_back(tap);
    out.offsets.push_back(tap.offset);
  }
  // An axis without taps leaves the pass without phases; its layout only has to be harmless.
  if (out.offsets.empty()) out.offsets.push_back(0);
  std::ranges::sort(out.offsets, by_remainder(tiled.source_step));
  out.offsets.erase(std::unique(out.offsets.begin(), out.offsets.end()), out.offsets.end());
  tiled.least_offset = std::ranges::min(out.offsets);
  tiled.most_offset = std::ranges::max(out.offsets);

  std::ranges::sort(out.taps, {}, &Tap::phase);
  for (Index i = 0; i < std::ssize(out.taps); ++i) {
    if (i == 0 || out.taps[i].phase != out.taps[i - 1].phase) out.phases.push_back({i, i});
    ++out.phases.back().end;
  }
}

bool Tiler::reads_padding() const {
  return std::ranges::any_of(axes_, [](const AxisTaps& axis) {
    const Index last = (axis.tiled.positions - 1) * axis.tiled.source_step + axis.tiled.most_offset;
    return axis.tiled.least_offset < 0 || last >= axis.tiled.source_size;
  });
}

Index Tiler::positions() const {
  Index count = 1;
  for (const AxisTaps& axis : axes_) count *= axis.tiled.positions;
  return count;
}

double Tiler::products() const {
  double count = static_cast<double>(positions());
  for (const AxisTaps& axis : axes_) count *= static_cast<double>(axis.taps.size());
  return count;
}

// One segment for each set of taps whose reads overlap. Returns the number of slots.
Index Tiler::split_slots(const AxisTaps& axis, Index tile, std::vector<Segment>* segments,
                         std::vector<Index>* offset_slots) {
  const Index step = axis.tiled.source_step;
  Index slots = 0;
  for (Index i = 0; i < std::ssize(axis.offsets); ++i) {
    const Index gap = i == 0 ? 0 : axis.offsets[i] - axis.offsets[i - 1];
    const bool overlaps = gap > 0 && gap <= tile * step && (step == 1 || gap % step == 0);
    const Index added = !overlaps ? tile : step == 1 ? gap : gap / step;
    slots += added;
    if (!segments) continue;
    if (!overlaps) segments->push_back({axis.offsets[i], 0});
    segments->back().length += added;
    offset_slots->push_back(slots - tile);
  }
  return slots;
}

void Tiler::assign_slots(AxisTaps& axis, bool adjacent, bool in_place) {
  TiledAxis& tiled = axis.tiled;
  std::vector<Index> offset_slots;
  const Index split = split_slots(axis, tiled.tile, &axis.segments, &offset_slots);
  const Index contiguous =
      (tiled.tile - 1) * tiled.source_step + tiled.most_offset - tiled.least_offset + 1;
  // Keeping the source's order lets neighbouring taps merge into one run.
  if (in_place || (contiguous == split && !adjacent)) {
    const Index origin = in_place ? 0 : axis.tiled.least_offset;
    tiled.slots = in_place ? tiled.source_size : contiguous;
    tiled.slot_step = tiled.source_step;
    tiled.segment_step = 1;
    axis.segments = {{origin, tiled.slots}};
    for (Tap& tap : axis.taps) tap.slot = tap.offset - origin;
  } else {
    tiled.slots = split;
    tiled.slot_step = 1;
    tiled.segment_step = tiled.source_step;
    for (Tap& tap : axis.taps) {
      const auto found =
          std::ranges::lower_bound(axis.offsets, tap.offset, by_remainder(tiled.source_step));
      tap.slot = offset_slots[found - axis.offsets.begin()];
    }
  }
  tiled.segments = list_of(axis.segments);
}

void Tiler::add_phases(int index, Phase phase, std::array<Range, kAxes> taps) {
  if (index < kAxes) {
    for (const Range& range : axes_[index].phases) {
      phase.first[index] = axes_[index].taps[range.begin].phase;
      taps[index] = range;
      add_phases(index + 1, phase, taps);
    }
    return;
  }
  phase.taps.begin = std::ssize(tap_slots_);
  const auto add_taps = [&](const auto& self, int i, Index slot, Index weight) -> void {
    if (i == kAxes) {
      tap_slots_.push_back(slot);
      tap_weights_.push_back(weight);
      return;
    }
    for (const Tap& tap : list_of(axes_[i].taps).slice(taps[i])) {
      self(self, i + 1, slot * axes_[i].tiled.slots + tap.slot, weight * window_[i] + tap.weight);
    }
  };
  add_taps(add_taps, 0, 0, 0);
  phase.taps.end = std::ssize(tap_slots_);
  phases_.push_back(phase);
}

Tiling Tiler::tile(const TileLimits& limits) {
  Extents positions, halo;
  for (int i = 0; i < kAxes; ++i) {
    const AxisTaps& axis = axes_[i];
    const Index step = axis.tiled.source_step;
    positions[i] = axis.tiled.positions;
    halo[i] = limits.in_order ? 0 : (axis.tiled.most_offset - axis.tiled.least_offset) / step;
  }
  const Extents tile = choose_tile(positions, halo, limits.width_unit, [&](const Extents& tile) {
    if (volume(tile) > limits.positions) return false;
    if (volume(tile) <= limits.least_positions) return true;
    double slots = 1;
    for (int i = 0; i < kAxes; ++i) {
      slots *= static_cast<double>(split_slots(axes_[i], tile[i], nullptr, nullptr));
    }
    return slots <= static_cast<double>(limits.slots);
  });

  Tiling tiling{};
  tiling.in_place = limits.in_place;
  tiling.tile_positions = volume(tile);
  tiling.tiles = tiling.slots = tiling.most_copies = 1;
  for (int i = 0; i < kAxes; ++i) {
    TiledAxis& tiled = axes_[i].tiled;
    tiled.tile = tile[i];
    tiled.tiles = ceil_div(tiled.positions, tiled.tile);
    assign_slots(axes_[i], i == kWidth && limits.adjacent_width, limits.in_place);
    // The order of the taps is the order of the sum, and slots change with the tile.
    std::ranges::sort(axes_[i].taps, {}, [&](const Tap& tap) {
      return std::pair(tap.phase, limits.adjacent_width ? tap.slot : tap.offset);
    });
    tiling.axes[i] = tiled;
    tiling.tiles *= tiled.tiles;
    tiling.slots *= tiled.slots;
    tiling.most_copies *=
        i == kWidth && tiled.mode == PaddingMode::kConstant ? tiled.segments.size : tiled.slots;
    tiling.has_gaps |= std::ssize(axes_[i].phases) < min(tiled.result_step, tiled.result_size);
  }
  if (limits.in_place) tiling.slots = tiling.most_copies = 0;
  add_phases(0, {}, {});
  tiling.phases = list_of(phases_);
  tiling.tap_slots = list_of(tap_slots_);
  tiling.tap_weights = list_of(tap_weights_);
  return tiling;
}

}  // namespace gradops
