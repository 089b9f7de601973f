// Builds a Tiling, and owns the tables that it points to.
#pragma once

#include <vector>

#include "cpu/runtime/tile_size.h"
#include "ops/conv/call.h"
#include "ops/conv/cpu/tiling.h"

namespace gradops {

struct TileLimits {
  Index positions, slots;     // the most in a tile
  Index least_positions = 1;  // `slots` does not shrink a tile below this
  Index width_unit = 1;       // see choose_tile
  // Neighbours along the width get neighbouring slots, and taps are ordered by slot. The order then
  // depends on the tile, so these limits must depend on the shape alone.
  bool adjacent_width = false;
  bool in_order = false;  // tiles are stretches of memory, whatever their halo
  bool in_place = false;  // only if the pass never reads padding
};

inline bool is_identity(const Axis& axis) {
  return axis.window == 1 && axis.stride == 1 && axis.low == 0 && axis.input == axis.output;
}

class Tiler {
 public:
  Tiler(const Window& window, ConvPass pass);

  bool reads_padding() const;
  Index positions() const;

  // Pairs of a position and one of its phase's taps.
  double products() const;

  // The result is valid for as long as this object; call it once.
  Tiling tile(const TileLimits& limits);

 private:
  struct Tap {
    Index phase, offset, weight, slot = 0;
  };
  struct AxisTaps {
    TiledAxis tiled;
    std::vector<Tap> taps;       // by phase
    std::vector<Range> phases;   // of taps
    std::vector<Index> offsets;  // distinct, by remainder modulo source_step and then by value
    std::vector<Segment> segments;
  };

  static void find_taps(const Axis& axis, ConvPass pass, AxisTaps& out);
  static Index split_slots(const AxisTaps& axis, Index tile, std::vector<Segment>* segments,
                           std::vector<Index>* offset_slots);
  static void assign_slots(AxisTaps& axis, bool adjacent, bool in_place);
  void add_phases(int index, Phase phase, std::array<Range, kAxes> taps);

  std::array<AxisTaps, kAxes> axes_;
  std::vector<Phase> phases_;
  std::vector<Index> tap_slots_, tap_weights_;
  Extents window_;
};

}  // namespace gradops
