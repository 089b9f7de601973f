// Tells a microkernel what to fetch for later while it multiplies.
#pragma once

#include "cpu/runtime/tuning.h"

namespace gradops {

// `rows` stretches of `bytes` each, which start `pitch` bytes apart.
struct AddressBlock {
  std::uintptr_t begin;
  Index bytes, rows, pitch;
};

// Two blocks of memory, which a loop fetches one after the other by moving `step` bytes on for each
// of its terms. It can go on to another row only between register tiles.
class PrefetchStream {
 public:
  std::uintptr_t next;
  Index step = 0;

  GRADOPS_INLINE PrefetchStream() : next(reinterpret_cast<std::uintptr_t>(this)) {}
  PrefetchStream(const PrefetchStream&) = delete;

  // There are `terms` to spread them over, and `depth` of those in each register tile.
  GRADOPS_INLINE void start(AddressBlock first, AddressBlock second, Index terms, Index depth) {
    first = joined(first), second = joined(second);
    const Index even =
        ceil_div(first.bytes * first.rows + second.bytes * second.rows, max(terms, 1));
    // A tile takes a whole row, since what it fetched beyond the row's end would be wasted.
    const auto step_in = [&](const AddressBlock& block) __attribute__((always_inline)) {
      return min(kCacheLine, block.rows > 1 ? ceil_div(block.bytes, max(depth, 1)) : even);
    };
    now_ = first, step = step_in(first);
    then_ = second, then_step_ = step_in(second);
    enter_row();
  }

  GRADOPS_INLINE void reached(std::uintptr_t address) {
    next = address;
    if (next < end_) return;
    now_.begin += now_.pitch, --now_.rows;
    enter_row();
  }

 private:
  GRADOPS_INLINE static AddressBlock joined(AddressBlock block) {
    if (block.bytes == block.pitch) block.bytes *= block.rows, block.rows = 1;
    if (block.bytes == 0) block.rows = 0;
    return block;
  }

  GRADOPS_INLINE void enter_row() {
    if (now_.rows == 0) now_ = then_, step = then_step_, then_.rows = 0;
    next = now_.begin, end_ = next + now_.bytes;
    // With nothing left, it fetches itself: a line that is in L1 costs nothing.
    if (now_.rows == 0) next = reinterpret_cast<std::uintptr_t>(this), step = 0, end_ = UINTPTR_MAX;
  }

  std::uintptr_t end_ = UINTPTR_MAX;
  AddressBlock now_ = {}, then_ = {};
  Index then_step_ = 0;
};

}  // namespace gradops
