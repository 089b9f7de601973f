// Arrays as kernels see them: row-major, with a leading axis of independent problems.
// `of` finds one problem's array, given the type of an element or its size in bytes.
#pragma once

#include <cstddef>

#include "common/arithmetic.h"

namespace gradops {

GRADOPS_INLINE const void* advance(const void* data, Index bytes) {
  return static_cast<const std::byte*>(data) + bytes;
}
GRADOPS_INLINE void* advance(void* data, Index bytes) {
  return static_cast<std::byte*>(data) + bytes;
}

struct Operand {
  const void* data = nullptr;
  Index problem_step = 0;  // zero when the problems share it
  template <class E>
  GRADOPS_INLINE const E* of(Index problem) const {
    return data ? static_cast<const E*>(data) + problem * problem_step : nullptr;
  }
  GRADOPS_INLINE const void* of(Index problem, Index bytes) const {
    return advance(data, problem * problem_step * bytes);
  }
};

struct Result {
  void* data = nullptr;
  Index problem_step = 0;
  template <class E>
  GRADOPS_INLINE E* of(Index problem) const {
    return static_cast<E*>(data) + problem * problem_step;
  }
  GRADOPS_INLINE void* of(Index problem, Index bytes) const {
    return advance(data, problem * problem_step * bytes);
  }
};

using Shape = List<Index>;
inline constexpr int kMostAxes = 64;

Index product(Shape shape);

}  // namespace gradops
