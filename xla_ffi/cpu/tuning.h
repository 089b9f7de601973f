// The block sizes and thresholds of the planners.
#pragma once

#include "common/arithmetic.h"

namespace gradops {

inline constexpr Index kKiB = 1 << 10, kMiB = 1 << 20;
inline constexpr Index kCacheLine = 64;

// Scratch that stays allocated between calls.
inline constexpr Index kIdleScratchBytes = 64 * kMiB;
// Packed weights of the problems that are in progress at once.
inline constexpr Index kPackedWeightBytes = 8 * kMiB;

// Work is counted in vector multiply-adds; moving a vector to or from memory costs about this many.
inline constexpr Index kMoveWork = 16;
// Less work than this is not worth waking a thread for.
inline constexpr Index kWorkPerThread = 150'000;
// Several tasks each, so that a thread that starts late or runs slowly holds nobody up.
inline constexpr Index kTasksPerThread = 8;

// A tile of a dense forward pass or input gradient. In a smaller one, fetching the weights anew for
// each tile begins to show.
inline constexpr Index kLeastDenseTilePixels = 192, kMostDenseTilePixels = 384;
// A tile of a pool or a copy: the larger of what it reads and writes, and its results.
inline constexpr Index kStreamTileBytes = 256 * kKiB, kStreamTilePixels = 4096;

// The float32 sums of a task that unpools a half type, unless one channel needs more.
inline constexpr Index kUnpoolSumBytes = 4 * kMiB;

// The sizes from here to CacheBlocks fix the order of sums, so they must not depend on the machine.

// The partial sums of a weight or bias gradient: their size together, and their number.
inline constexpr Index kPartialSumBytes = 2 * kMiB, kMostSlices = 64;
// A tile of a dense weight gradient, which is summed in registers, and one vector of its channels.
inline constexpr Index kGradTilePixels = 112, kGradStageBytes = 320 * kKiB;
// A tile of the scattering input gradient, and the part of its product that is made at once.
inline constexpr Index kScatterTilePixels = 4096, kScatterTileBytes = 256 * kKiB;
inline constexpr Index kScatterRows = 96, kScatterColumns = 256;
// A lane kernel's tile with all its channels, and one vector of it if that is gathered. Tiles
// outgrow both where the window's halo would dominate.
inline constexpr Index kLaneTileBytes = 256 * kKiB, kGatheredLaneBytes = 16 * kKiB;
inline constexpr Index kLanePixelsPerTap = 4, kLeastLanePixels = 56, kMostLanePixels = 256;

// Shares of this machine's L2 cache, in bytes.
struct CacheBlocks {
  Index dense_stage;  // the staged source of a dense tile
  Index panel_chunk;  // the weights that all rows of a tile use before the next ones
  Index grad_block;   // the part of a weight gradient that a task sums
  Index lane_tile;    // a lane kernel's tile, source and result; the next is fetched beside it
};

const CacheBlocks& cache_blocks();

}  // namespace gradops
