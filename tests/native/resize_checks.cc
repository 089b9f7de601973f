// Random resizes, with results from plain loops.
#include <bit>

#include "harness.h"

namespace gradops::testing {

Check random_resize(Random& random) {
  const Index rank = random.between(1, 3);
  Sizes shape{random.between(1, 2), random.between(1, 3)};
  for (Index axis = 0; axis < rank; ++axis) shape.push_back(random.between(1, rank == 1 ? 700 : 7));
  shape.push_back(random.among({1, 3, 16, 21}));
  // Positive, so that no result is -0.
  Check check{"resize", {random.integers(shape, 1, 2)}, {}};
  Array y = check.operands[0];
  for (Index axis = 2; axis < 2 + rank; ++axis) {
    const Array x = y;
    const Index inputs = shape[axis], outputs = shape[axis] = random.between(1, 2 * inputs),
                inside = product(to_shape(shape).slice({axis + 1, rank + 3}));
    y = Array(shape);
    for (Index output = 0; output < outputs; ++output) {
      const Index start = random.between(0, inputs),
                  count = random.between(0, min(inputs - start, 3));
      check.attributes["starts"].push_back(start), check.attributes["counts"].push_back(count);
      Sizes& weights = check.attributes["weights"];
      for (Index input = start; input < start + count; ++input) {
        const double weight = random.between(1, 2) / 2.0;
        weights.push_back(std::bit_cast<Index>(weight));
        for (Index i = 0; i < std::ssize(y.values) / outputs; ++i) {
          y.values[(i / inside * outputs + output) * inside + i % inside] +=
              weight * x.values[(i / inside * inputs + input) * inside + i % inside];
        }
      }
    }
  }
  check.results.push_back(y);
  return check;
}

}  // namespace gradops::testing
