#include "common/check.h"

namespace gradops {

std::ostream& operator<<(std::ostream& out, Shape shape) {
  out << '(';
  for (Index i = 0; i < shape.size; ++i) out << (i ? ", " : "") << shape[i];
  return out << ')';
}

void check_shape(const char* name, Shape shape, Index least_rank, Index most_rank) {
  require(least_rank <= shape.size && shape.size <= most_rank, name, " has shape ", shape,
          "; its rank must be from ", least_rank, " to ", most_rank);
  Index elements = 1;
  for (Index size : shape) {
    require(size >= 0 && size <= kLargestSize / elements, name, " has shape ", shape,
            "; at most 2**40 elements are supported");
    elements *= max(size, 1);
  }
}

void check_reach(const char* name, Shape array, Index first, Shape sizes, Shape steps) {
  check_shape(name, array, 0, kMostAxes);
  check_attribute(name, sizes, sizes.size, 1);
  check_attribute(name, steps, sizes.size, 0);
  check_shape(name, sizes, 0, kMostAxes);
  double last = first;
  for (Index i = 0; i < sizes.size; ++i) last += (sizes[i] - 1.0) * steps[i];
  require(first >= 0 && last < product(array), name, " starts at ", first, " with the sizes ",
          sizes, " and the steps ", steps, "; that leaves its array, of shape ", array);
}

void check_problems(const char* name, Shape operand, Index problems) {
  require(operand[0] == problems || operand[0] == 1, name, " has shape ", operand,
          "; its problem axis must be 1 or the result's, ", problems);
}

void check_attribute(const char* name, Shape values, Index rank, Index least) {
  require(values.size == rank, name, " is ", values, "; it needs one entry for each of ", rank,
          " axes");
  for (Index value : values) {
    require(least <= value && value <= kLargestSize, name, " is ", values,
            "; entries must be from ", least, " to 2**40");
  }
}

Index product(Shape shape) {
  Index elements = 1;
  for (Index size : shape) elements *= size;
  return elements;
}

}  // namespace gradops
