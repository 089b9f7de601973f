// Keeps down the cost of page faults in large buffers. All of this is only hints.
#pragma once

#include "common/arithmetic.h"

namespace gradops {

inline constexpr Index kHugePage = 2 << 20;

// Asks for huge pages where they lie wholly inside the buffer.
void prefer_huge_pages(void* data, Index bytes);

// For a result that is about to be written. XLA maps one block for all of a program's temporaries,
// afresh for each `execution`, and small pages there can take longer than the arithmetic. So if the
// result lies in such a block, this asks for huge pages in the whole of it.
void prepare_result_pages(void* data, Index bytes, Index execution);

}  // namespace gradops
