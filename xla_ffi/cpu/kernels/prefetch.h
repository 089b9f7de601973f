// Fetches the next tile into L2 while the present one is computed.
//
// A kernel that takes one vector of channels at a time visits memory in an order that hardware
// prefetchers cannot follow. This reads ahead in address order, a few lines at a time.
#pragma once

#include "cpu/kernels/simd.h"
#include "cpu/tiling.h"
#include "cpu/tuning.h"

namespace gradops::GRADOPS_ISA {

// The cache lines of some channels of a box of pixels.
class LineWalk {
 public:
  LineWalk() = default;

  template <class E>
  LineWalk(const E* array, const Tiling& tiling, Index TiledAxis::* size, Index channels,
           const Box& box, Range wanted) {
    if (box.size() == 0) return;
    Index step = channels * sizeof(E), offset = wanted.begin * sizeof(E);
    for (int i = kWidth; i >= 0; step *= tiling.axes[i--].*size) {
      offset += box.axes[i].begin * step;
      steps_[i] = step;
      counts_[i] = left_[i] = box.axes[i].size();
    }
    piece_bytes_ = wanted.size() * sizeof(E);
    if (wanted.size() == channels) {
      piece_bytes_ *= counts_[kWidth];
      counts_[kWidth] = left_[kWidth] = 1;
    }
    piece_ = reinterpret_cast<std::uintptr_t>(array) + offset;
    line_ = piece_ & -kCacheLine;
    lines_ = counts_[0] * counts_[1] * counts_[2] * counts_[3] * ceil_div(piece_bytes_, kCacheLine);
  }

  Index lines() const { return lines_; }

  // Returns how many of `count` lines were left over at the end.
  GRADOPS_INLINE Index fetch(Index count) {
    while (count > 0 && piece_) {
      const std::uintptr_t end = piece_ + piece_bytes_;
      std::uintptr_t line = line_;
      for (; line < end && count > 0; line += kCacheLine, --count) {
        __builtin_prefetch(reinterpret_cast<const void*>(line), 0, 2);
      }
      line_ = line;
      if (line >= end) next_piece();
    }
    return count;
  }

 private:
  GRADOPS_INLINE void next_piece() {
    for (int i = kWidth; i >= 0; --i) {
      if (--left_[i] > 0) {
        piece_ += steps_[i];
        line_ = piece_ & -kCacheLine;
        return;
      }
      left_[i] = counts_[i];
      piece_ -= (counts_[i] - 1) * steps_[i];
    }
    piece_ = 0;
  }

  std::uintptr_t piece_ = 0, line_ = 0;
  Index piece_bytes_ = 0, lines_ = 0;
  Index steps_[kAxes] = {}, counts_[kAxes] = {}, left_[kAxes] = {};
};

// Spreads two walks evenly over a known amount of work.
class Prefetcher {
 public:
  Prefetcher() = default;
  Prefetcher(const LineWalk& first, const LineWalk& second, Index work)
      : first_(first),
        second_(second),
        rate_(ceil_div((first.lines() + second.lines()) << kFractionBits, max(work, 1))) {}

  GRADOPS_INLINE void after(Index work) {
    owed_ += work * rate_;
    if (owed_ < kLeastBurst << kFractionBits) return;
    second_.fetch(first_.fetch(owed_ >> kFractionBits));
    owed_ &= (1 << kFractionBits) - 1;
  }

  void finish() { second_.fetch(first_.fetch(INT64_MAX)); }

 private:
  static constexpr int kFractionBits = 10;  // of the rate, in lines for each unit of work
  static constexpr Index kLeastBurst = 8;   // lines, to make up for the cost of starting
  LineWalk first_, second_;
  Index rate_ = 0, owed_ = 0;
};

}  // namespace gradops::GRADOPS_ISA
