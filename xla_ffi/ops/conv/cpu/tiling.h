// Cuts a convolution pass into tiles, and says where each tile's input lies once it is staged.
//
// Every pass is a correlation over "positions" q: tap t of position q reads the source at
// q * source_step + offset(t). In the forward pass and the weight gradient the positions are the
// outputs. In the input gradient they are the inputs divided by the stride, and each remainder is a
// "phase" with taps of its own, so that no arithmetic is spent on inserted zeros.
//
// A tile's source is copied ("staged") into a box of slots with the padding filled in, after which
// kernels need no bounds checks. Only slots that some tap reads exist, so neither stride nor
// dilation inflates the box.
#pragma once

#include "common/box.h"

namespace gradops {

// Consecutive slots that hold the source from `offset` on, `segment_step` apart.
struct Segment {
  Index offset, length;
};

struct TiledAxis {
  Index source_size, result_size, source_step, result_step;
  Index least_offset, most_offset;
  Index positions, tile, tiles;
  Index slots, slot_step;  // neighbouring positions are slot_step slots apart
  Index segment_step;
  List<Segment> segments;
  PaddingMode mode;
};

struct Phase {
  Index first[kAxes];  // position q is result first + q * result_step
  Range taps;
};

struct Tiling {
  TiledAxis axes[kAxes];
  List<Phase> phases;
  List<Index> tap_slots;    // the slot that each tap reads for a tile's first position
  List<Index> tap_weights;  // each tap's place in the window
  Index tiles, tile_positions, slots;
  Index most_copies;  // bounds list_copies
  bool has_gaps;      // some results belong to no phase, because no tap reaches them
  bool in_place;      // nothing is staged: the slots are the source's own pixels
};

// `count` slots from `slot` on hold source pixels from `pixel` on, the width's segment_step apart.
struct Copy {
  Index slot, pixel, count;
};

// Positions along the width: the first one's slot and result pixel.
struct Row {
  Index slot, pixel;
};

struct Rows {
  List<Row> rows;
  Index width;
};

Box tile_box(const Tiling& tiling, Index tile);

// What to copy to stage a tile, by ascending slot. The slots in between are padding.
List<Copy> list_copies(const Tiling& tiling, const Box& box, Copy* storage);

// The positions of a tile that exist in a phase. Needs room for tile_positions rows.
Rows list_rows(const Tiling& tiling, const Box& box, const Phase& phase, Row* storage);

// The pixels from a tile's first to its last, or none where they are mostly not the tile's.
Range source_range(const Tiling& tiling, const Box& box);
Range result_range(const Tiling& tiling, const Box& box);

// The result pixels of a tile in all phases and gaps.
Box result_box(const Tiling& tiling, const Box& box);

}  // namespace gradops
