// Calls that a program might make by mistake, and shapes too large to allocate.
#include <algorithm>
#include <limits>

#include "harness.h"

namespace gradops::testing {
namespace {

constexpr Index kMost = std::numeric_limits<Index>::max(), kMostElements = 1 << 17;

Index changed(Index value, Random& random) {
  if (random.one_in(2) && value > -kMost && value < kMost) return value + random.among({-1, 1});
  return random.among({0, 0, 1, 2, -1, 255, 256, Index{1} << 31, Index{1} << 32, kLargestSize,
                       -kLargestSize, kLargestSize + 1, kMost, -kMost - 1});
}

void change(Sizes& sizes, Random& random) {
  const Index last = std::ssize(sizes) - 1, kind = last < 0 ? 0 : random.between(0, 9);
  if (kind == 0) return sizes.push_back(1);
  if (kind == 1) return sizes.pop_back();
  Index& size = sizes[random.between(0, last)];
  if (kind == 2) return std::swap(size, sizes[random.between(0, last)]);
  size = changed(size, random);
}

// An empty array may have any sizes beside its zero.
bool can_exist(const Sizes& shape) {
  double elements = 1;
  for (Index size : shape) elements *= size < 0 ? INFINITY : static_cast<double>(size);
  return elements <= kMostElements;
}

void reshape(Array& array, const Sizes& shape) {
  if (!can_exist(shape)) return;
  array.shape = shape;
  array.values.resize(std::count(shape.begin(), shape.end(), 0) ? 0 : product(to_shape(shape)));
}

// The same change to every array can leave them consistent, and so reach the kernels.
void resize_all(Check& check, Random& random) {
  const Index axis = random.between(0, 4), size = changed(1, random);
  for (auto* arrays : {&check.operands, &check.results}) {
    for (Array& array : *arrays) {
      Sizes shape = array.shape;
      if (axis < std::ssize(shape)) shape[axis] = size;
      reshape(array, shape);
    }
  }
}

void change_attribute(Check& check, Random& random) {
  if (check.attributes.empty()) return;
  const auto place =
      std::next(check.attributes.begin(), random.between(0, std::ssize(check.attributes) - 1));
  if (random.one_in(20)) return void(check.attributes.erase(place));
  change(place->second, random);
}

void change_array(std::vector<Array>& arrays, Random& random) {
  if (arrays.empty()) return;
  Array& array = arrays[random.between(0, std::ssize(arrays) - 1)];
  const Index kind = random.between(0, 9);
  if (kind == 0) return arrays.pop_back();
  if (kind == 1) return arrays.push_back(Array(array));
  if (kind == 2) return void(array.dtype = static_cast<DType>(random.between(0, 6)));
  Sizes shape = array.shape;
  change(shape, random);
  reshape(array, shape);
}

void scramble_indices(Check& check, Random& random) {
  constexpr Index kLeast = std::numeric_limits<std::int32_t>::min();
  for (Array& array : check.operands) {
    if (array.dtype != DType::kUInt8 && array.dtype != DType::kInt32) continue;
    for (double& value : array.values) {
      value = random.one_in(4) ? random.among({kLeast, -kLeast - 1}) : random.between(-300, 3000);
    }
  }
}

}  // namespace

Check mutated(Check check, Random& random) {
  scramble_indices(check, random);
  for (Index changes = random.between(0, 3); changes > 0; --changes) {
    const Index kind = random.between(0, 4);
    if (kind == 0) resize_all(check, random);
    if (kind == 1) change_array(check.operands, random);
    if (kind == 2) change_array(check.results, random);
    if (kind >= 3) change_attribute(check, random);
  }
  return check;
}

Check enlarged(Check check, Random& random) {
  // Stretches the axes that the window leaves alone: the problems, the batch or both.
  const bool has_weights = check.target.starts_with("conv_");
  const Array* const weights = !has_weights                         ? nullptr
                               : check.target == "conv_weight_grad" ? &check.results[0]
                                                                    : &check.operands[1];
  const Index bits = random.between(16, 34),
              problem_bits = random.one_in(2) * random.between(0, bits);
  for (auto* arrays : {&check.operands, &check.results}) {
    for (Array& array : *arrays) {
      array.values.clear();
      if (array.shape[0] > 1 || arrays == &check.results) array.shape[0] <<= problem_bits;
      const bool is_dw = check.target == "conv_backward" && &array == &check.results[1];
      if (&array != weights && !is_dw && array.shape.size() > 2)
        array.shape[1] <<= bits - problem_bits;
    }
  }
  return check;
}

}  // namespace gradops::testing
