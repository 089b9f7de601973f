// Pools of many images of one channel, as channels-first pools arrive. Each image is taken as a
// plane of one channel of a single image, and a tile is transposed so that those fill the lanes.
#pragma once

#include "ops/pool/cpu/tile_reducer.h"

namespace gradops {

class TransposedTiles {
 public:
  // Adds the scratch that it needs to `layout`.
  TransposedTiles(const PoolTiling& tiling, ScratchLayout& layout);

  void run(const PoolTask& task, std::byte* scratch) const;

 private:
  const PoolTiling& tiling_;
  const TileReducer reducer_;
  Region source_tile_, result_tile_, winners_tile_;
};

}  // namespace gradops
