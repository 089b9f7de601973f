// Checks of what a handler is given. A failure throws std::invalid_argument.
#pragma once

#include <sstream>
#include <stdexcept>

#include "common/arrays.h"

namespace gradops {

// Bounds every size, stride, dilation and padding, so that sums of them cannot overflow.
inline constexpr Index kLargestSize = Index{1} << 40;

std::ostream& operator<<(std::ostream& out, Shape shape);

template <class... Parts>
void require(bool holds, const Parts&... message) {
  if (holds) return;
  std::ostringstream text;
  (text << ... << message);
  throw std::invalid_argument(text.str());
}

// Also bounds the product of the sizes that are not zero, which an empty array would not.
void check_shape(const char* name, Shape shape, Index least_rank, Index most_rank);

// That an attribute has an entry for each of `rank` axes, and none under `least`.
void check_attribute(const char* name, Shape values, Index rank, Index least);

// That all elements at `first` plus multiples of the steps, each less than its size, lie in an
// array.
void check_reach(const char* name, Shape array, Index first, Shape sizes, Shape steps);

// An operand has the result's number of problems, or one that they all share.
void check_problems(const char* name, Shape operand, Index problems);

}  // namespace gradops
