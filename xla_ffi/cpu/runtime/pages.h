// Keeps down the cost of page faults in large buffers. All of this is only hints.
//
// Advice belongs to addresses, not to an allocation, and one byte written under it takes 2 MB. So
// it must cover nobody else's memory, and must end before malloc can hand the addresses on.
#pragma once

#include <vector>

#include "common/arithmetic.h"

namespace gradops {

inline constexpr Index kHugePage = 2 << 20;

// Asks for huge pages where they lie wholly inside the buffer.
void prefer_huge_pages(void* data, Index bytes);
// Takes that back. Pages that are in use stay as they are.
void stop_preferring_huge_pages(void* data, Index bytes);

// Lives while a handler writes its results.
//
// XLA allocates one block for all of a program's temporaries, afresh for each `execution`, and
// small pages there can take longer than the arithmetic. If a result's block is a mapping of its
// own, all of it gets the advice, which goes with the mapping. Otherwise only the result does, for
// as long as this lives.
class ResultPages {
 public:
  explicit ResultPages(Index execution) : execution_(execution) {}
  ~ResultPages();
  ResultPages(const ResultPages&) = delete;
  ResultPages& operator=(const ResultPages&) = delete;

  void prepare(void* data, Index bytes);

 private:
  struct Advised {
    void* data;
    Index bytes;
  };
  [[maybe_unused]] Index execution_;
  std::vector<Advised> advised_;
};

}  // namespace gradops
