// Cuts a pool into tasks: problem x tile of results x block of channels.
#pragma once

#include <memory>

#include "common/box.h"
#include "cpu/runtime/machine.h"
#include "cpu/runtime/tile_size.h"
#include "ops/pool/call.h"
#include "ops/pool/cpu/spans.h"

namespace gradops {

inline Extents sizes_of(const Window& window, Index Axis::* field) {
  Extents sizes;
  for (int i = 0; i < kAxes; ++i) sizes[i] = window.axes[i].*field;
  return sizes;
}

inline Extents strides_of(const Extents& sizes, Index channels) {
  Extents strides;
  for (int i = kWidth; i >= 0; channels *= sizes[i--]) strides[i] = channels;
  return strides;
}

inline Index offset_of(const Box& box, const Extents& strides) {
  Index offset = 0;
  for (int i = 0; i < kAxes; ++i) offset += box.axes[i].begin * strides[i];
  return offset;
}

inline Extents sizes_of(const Box& box) {
  return {box.axes[0].size(), box.axes[1].size(), box.axes[2].size(), box.axes[3].size()};
}

// In elements, along each axis.
struct Strides {
  Extents source, result;
};

struct PoolTask {
  Index problem;
  Box results;
  Range channels;
};

// "Source" and "result" are the pool's input and output, or in a backward pass the reverse.
struct PoolTiling {
  // With `transposes`, each channel is a plane of its own, which tasks transpose into scratch.
  PoolTiling(const PoolCall& call, const Machine& machine, bool transposes);

  Index task_count() const { return call.problems * volume(tiles) * channel_blocks; }
  PoolTask task(Index index) const;

  const PoolCall& call;
  const Machine& machine;
  const bool backward, transposes;
  std::unique_ptr<AxisSpans> spans[kAxes];
  Extents sources, results, tile, tiles;
  Strides strides;  // of the arrays
  Index channel_block, channel_blocks;
  Index window_cells;

 private:
  void choose_blocks(Index pixels_per_result);
};

}  // namespace gradops
