// The block sizes and thresholds of convolution's planners.
#pragma once

#include "cpu/runtime/tuning.h"

namespace gradops {

// Packed weights of the problems that are in progress at once.
inline constexpr Index kPackedWeightBytes = 8 * kMiB;

// What a task packs of the dense kernels' weights, in all and of each row.
inline constexpr Index kPackTaskBytes = 64 * kKiB, kPackedRowBytes = 4 * kKiB;

// A layer with less arithmetic than this many times its moves is planned round its memory.
inline constexpr Index kShallowMoves = 4;

// A tile of a dense forward pass or input gradient. In a smaller one, fetching the weights anew for
// each tile begins to show.
inline constexpr Index kLeastDenseTilePixels = 192, kMostDenseTilePixels = 384;

// A dense weight gradient reads x too few times to gain from copying it if the layer is pointwise
// and has no more channels than this on one side; and so dy, with no more rows of dw than this.
inline constexpr Index kMostThinChannels = 96, kMostUnpackedRows = 384;

// Winograd's method: the multiply-adds that it costs to transform one vector to or from a point,
// and how many such transforms it costs to find a tile's pixels.
inline constexpr Index kWinogradPointWork = 8, kWinogradTileMoves = 1;
// With fewer channels in a group, the transforms outweigh the products.
inline constexpr Index kLeastWinogradChannels = 16;
inline constexpr Index kWinogradColumns = 128;  // in a block
// A block's tiles: the least that is worth keeping in L2, those of a block that does not fit there,
// and those of one that transforms its own weights.
inline constexpr Index kLeastWinogradTiles = 18, kStreamedWinogradTiles = 48,
                       kUnpackedWinogradTiles = 128;
inline constexpr Index kWinogradStripTiles = 16;  // copied to scratch at once
// The rows of a weight gradient's block that is not cut further, even if threads then stay idle.
inline constexpr Index kLeastWinogradGradRows = 8;

// What keeps Winograd's errors within kWinogradError of a window's largest magnitude times the sum
// of its filter's. A tile is not tried if its largest input is more than kWinogradSpan times some
// window's. Within kWinogradQuickSpan, a lower bound stands in for the windows' own.
inline constexpr float kWinogradError = 1e-5f, kWinogradSpan = 8, kWinogradQuickSpan = 4;
// A result's error is under this, times the root of the terms in a sum, times the root of its
// points' summed squares. Half as much would do if no two channels rounded alike.
inline constexpr float kWinogradRounding = 2.4e-7f;
// A weight gradient is made again if a term of its last transform is this many times its largest
// value. Ordinary data give about 3.
inline constexpr float kMostWinogradCancellation = 32;
// Beyond these inputs, the transforms could overflow or vanish.
inline constexpr float kLeastWinogradInput = 0x1p-100f, kLargestWinogradInput = 0x1p100f;
// Designed weights are integers, or up to this many times a power of two. Zeros are a mask unless
// they are this rare, as they are by chance in a random initialisation or in float16.
inline constexpr float kLargestDesignedWeight = 256;
inline constexpr Index kWeightsPerStrayZero = 1 << 17;

// The share of an image that a half type's dx makes again directly, for the sake of a padding mode,
// in a layer that has Winograd's method.
inline constexpr double kMostDirectFrame = 0.08;

// With more source channels in a group or a pixel, or a longer stride, staging planes for the
// kernels with the width in the lanes costs more than they save.
inline constexpr Index kMostWidthSources = 4, kMostWidthStride = 4;

// With more taps for each input, a channels-first depthwise layer is worth transposing.
inline constexpr Index kMostWidthTaps = 30, kMostWidthGradTaps = 14;

// How far a streamed depthwise kernel prefetches, in positions.
inline constexpr Index kLookaheadPixels = 21;

// The sizes from here to CacheBlocks fix the order of sums, so they must not depend on the machine.

// A dense weight gradient's tile: its positions, and the staged bytes of one vector of channels.
inline constexpr Index kGradTilePixels = 112, kGradStageBytes = 320 * kKiB;
// Storing a slice's sums and adding them to the others takes as long as a dozen more positions.
inline constexpr Index kLeastGradSlicePixels = 384;
// The terms of a Winograd product that are summed apart: channels, or a weight gradient's tiles.
inline constexpr Index kWinogradDepth = 128, kWinogradGradTiles = 64;
// With the width in the lanes: a tile's planes of sources and results, and a task's sums for dw.
inline constexpr Index kWidthTileBytes = 32 * kKiB, kWidthSumBytes = 16 * kKiB;
// A tile of the scattering input gradient, and the part of its product that is made at once.
inline constexpr Index kScatterTilePixels = 4096, kScatterTileBytes = 256 * kKiB;
inline constexpr Index kScatterRows = 96, kScatterColumns = 256;
// A depthwise kernel's tile, and what it stages of that at once.
inline constexpr Index kDepthwisePixels = 800, kLeastDepthwisePixels = 56,
                       kDepthwiseStageBytes = 64 * kKiB;
// Depthwise kernels do little for each weight, so that more partial sums would show, except in
// slices of this many pixels.
inline constexpr Index kDepthwisePartialSumBytes = 512 * kKiB, kLongDepthwiseSlicePixels = 2048;
// What they transpose of a channels-first source at once.
inline constexpr Index kTransposedLineBytes = 16 * kKiB;
// A depthwise layer with more products for each input than both of these is worth staging.
inline constexpr Index kMostStreamedTaps = 12, kStreamedTapsPerLane = 2;
// Depthwise layers by rows: what a tile reads of a row in place, and of one that it stages.
inline constexpr Index kLongestRowBytes = 128 * kKiB, kStagedRowBytes = 32 * kKiB;
// Their limits: the last two are of a layer that is staged, and of a window's width over its runs
// where a vector holds several pixels.
inline constexpr Index kMostRowStride = 8, kMostRowTaps = 512, kMostStagedRowChannels = 48,
                       kMostFlatColumns = 9;
// The vectors of a unit of several pixels, and the units that repay a slice of a weight gradient.
inline constexpr Index kMostUnitVectors = 8, kLeastSliceUnits = 384;
// Smaller arrays are probably in a cache, where prefetching them only costs time.
inline constexpr Index kMostCachedRowsBytes = 2 * kMiB;
// In multiply-adds: staging one permutation of a slot, each vector of sources that it is gathered
// from, and the dense kernel's store of one group's results.
inline constexpr Index kPermutationWork = 7, kGatherWork = 4, kGroupStoreWork = 10;

// Shares of this machine's L2 cache, in bytes.
struct CacheBlocks {
  Index dense_stage;     // the staged source of a dense tile
  Index grad_block;      // the part of a weight gradient that a task sums
  Index winograd_tiles;  // the transformed sources and results of a block of tiles
};

inline CacheBlocks cache_blocks() {
  const Index l2 = l2_bytes();
  return {.dense_stage = l2 / 2, .grad_block = l2 * 9 / 16, .winograd_tiles = l2 * 5 / 8};
}

}  // namespace gradops
