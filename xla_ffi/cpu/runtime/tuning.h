// The sizes and thresholds that all planners share.
#pragma once

#include "common/arithmetic.h"

namespace gradops {

inline constexpr Index kKiB = 1 << 10, kMiB = 1 << 20;
#if defined(GRADOPS_CACHE_LINE)  // Lets tests try another machine's.
inline constexpr Index kCacheLine = GRADOPS_CACHE_LINE;
#elif defined(__APPLE__) && defined(__aarch64__)
inline constexpr Index kCacheLine = 128;
#else
inline constexpr Index kCacheLine = 64;
#endif

// Scratch that stays allocated between calls: enough for Winograd on 64 threads.
inline constexpr Index kIdleScratchBytes = 256 * kMiB;
// Work is counted in vector multiply-adds; moving a vector to or from memory costs about this many.
inline constexpr Index kMoveWork = 16;
// Less work than this is not worth waking a thread for.
inline constexpr Index kWorkPerThread = 150'000;
// Several tasks each, so that a thread that starts late or runs slowly holds nobody up.
inline constexpr Index kTasksPerThread = 8;

// A tile of a pool or a copy: the larger of what it reads and writes, and its results.
inline constexpr Index kStreamTileBytes = 256 * kKiB, kStreamTilePixels = 4096;

// The partial sums of a long sum that is cut into slices: their size together, and their number.
// They fix the order of the sum, so they must not depend on the machine.
inline constexpr Index kPartialSumBytes = 2 * kMiB, kMostSlices = 64;

inline constexpr Index kLeastL2Bytes = 256 * kKiB;
// The L2 cache that one core can count on.
Index l2_bytes();

}  // namespace gradops
