// Every block size and threshold of the planners.
#pragma once

#include <cstdlib>

#include "common/arithmetic.h"

#define TUNE(name, value) static const Index name = getenv(#name) ? atol(getenv(#name)) : (value)

namespace gradops {

inline constexpr Index kKiB = 1 << 10, kMiB = 1 << 20;
inline constexpr Index kCacheLine = 64;

// Scratch that stays allocated between calls.
inline constexpr Index kIdleScratchBytes = 64 * kMiB;

#ifndef GRADOPS_ISA
// Work is counted in vector multiply-adds; moving a vector to or from memory costs about this many.
inline constexpr Index kMoveWork = 16;
// Less work than this is not worth waking a thread for.
TUNE(kWorkPerThread, 150'000);
// Several tasks each, so that a thread that starts late or runs slowly holds nobody up.
TUNE(kTasksPerThread, 8);

// Packed weights of the problems that are in progress at once.
inline constexpr Index kPackedWeightBytes = 8 * kMiB;
// The partial sums of a weight or bias gradient: their size together, and their number.
TUNE(kPartialSumBytes, 2 * kMiB);
inline constexpr Index kMostSlices = 64;

// Dense kernels: a tile of pixels and its staged input stay in L2.
TUNE(kDenseTilePixels, 384);
TUNE(kDenseStageBytes, 384 * kKiB);
// The piece of a weight panel that all rows of a tile use before the next piece.
TUNE(kPanelChunkBytes, 128 * kKiB);
TUNE(kPanelVectors, 4);
TUNE(kInPlace, 1);
// Dense weight gradient: pixels summed in registers at a time, and the block of dw kept in L2.
TUNE(kGradTilePixels, 128);
TUNE(kGradBlockBytes, 320 * kKiB);
TUNE(kGradPanelVectors, 4);
// Scattering input gradient: the tile of dx, and the rows and columns of the product made at once.
TUNE(kScatterTileBytes, 256 * kKiB);
TUNE(kScatterTilePixels, 2048);
TUNE(kScatterRows, 96);
TUNE(kScatterColumns, 256);

// Channels-in-lanes kernels: the staged input of one vector of channels stays in L1, and the tile
// with all of its channels in L2.
TUNE(kLaneStageBytes, 24 * kKiB);
TUNE(kLaneLeastPositions, 112);

// Pools: the larger of a tile's input and result.
TUNE(kPoolTileBytes, 256 * kKiB);
inline constexpr Index kPoolTilePixels = 4096;
#endif

}  // namespace gradops
