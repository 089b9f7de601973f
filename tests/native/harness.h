// Calls handlers without XLA, on buffers of exactly their size, so that sanitizers see every stray
// access. Values are small integers, which every type holds and float32 sums exactly.
#pragma once

#include <cmath>
#include <cstring>
#include <map>
#include <memory>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "common/call.h"
#include "halves.h"

namespace gradops::testing {

using Sizes = std::vector<Index>;

inline Shape to_shape(const Sizes& sizes) { return {sizes.data(), std::ssize(sizes)}; }

struct Array {
  Array(Sizes sizes, double value = 0) : shape(sizes), values(product(to_shape(sizes)), value) {}

  // Element `offset` of a problem; an array with one problem shares it.
  double& at(Index problem, Index offset) {
    return values[(shape[0] == 1 ? 0 : problem * (std::ssize(values) / shape[0])) + offset];
  }

  Sizes shape;
  std::vector<double> values;
  DType dtype = DType::kOther;  // kOther: the float type of the call
};

class Random {
 public:
  explicit Random(Index seed) : engine_(seed) {}
  Index between(Index low, Index high) { return low + engine_() % (high - low + 1); }
  bool one_in(Index n) { return between(1, n) == 1; }
  Index among(std::initializer_list<Index> choices) {
    return choices.begin()[between(0, choices.size() - 1)];
  }
  Array integers(Sizes shape, Index low = -3, Index high = 3) {
    Array array(shape);
    for (double& value : array.values) value = between(low, high);
    return array;
  }

 private:
  std::mt19937_64 engine_;
};

class FakeCall final : public Call {
 public:
  std::map<std::string, Sizes> attributes;

  Shape integers(const char* name) const override { return to_shape(attribute(name)); }
  Index integer(const char* name) const override {
    require(attribute(name).size() == 1, name, " has the wrong type");
    return attribute(name)[0];
  }
  double real(const char* name) const override { return integer(name); }
  bool flag(const char* name) const override { return integer(name); }
  bool has(const char* name) const override { return attributes.contains(name); }

 private:
  const Sizes& attribute(const char* name) const {
    require(has(name), name, " is missing");
    return attributes.at(name);
  }
};

inline std::vector<std::byte> encode(const Array& array, DType dtype) {
  std::vector<std::byte> bytes;
  const auto append = [&](auto convert) {
    bytes.resize(array.values.size() * sizeof(convert(0)));
    std::byte* to = bytes.data();
    for (double value : array.values) {
      const auto element = convert(value + 0.0);
      std::memcpy(to, &element, sizeof element);
      to += sizeof element;
    }
  };
  if (dtype == DType::kFloat64) append([](double v) { return v; });
  if (dtype == DType::kFloat32) append([](double v) { return float(v); });
  if (dtype == DType::kBFloat16) append([](double v) { return to_bfloat16(float(v)); });
  if (dtype == DType::kFloat16) append([](double v) { return to_float16(float(v)); });
  // A mutation may give an integer type to an array that holds an inf.
  const auto whole = [](double v) { return std::isfinite(v) ? std::int32_t(v) : 0; };
  if (dtype == DType::kInt32) append(whole);
  if (dtype == DType::kUInt8 || dtype == DType::kBool)
    append([&](double v) { return std::uint8_t(whole(v)); });
  return bytes;
}

// Element `place` of an array of floats.
inline double decode(const std::vector<std::byte>& bytes, DType dtype, Index place) {
  const auto read = [&](auto element) {
    std::memcpy(&element, bytes.data() + place * sizeof element, sizeof element);
    return element;
  };
  if (dtype == DType::kFloat64) return read(double{});
  if (dtype == DType::kFloat32) return read(float{});
  return dtype == DType::kBFloat16 ? widen(read(BFloat16{})) : widen(read(Float16{}));
}

// One call of a target, and what it must give.
struct Check {
  std::string target;  // without prefix and version
  std::vector<Array> operands, results;
  std::map<std::string, Sizes> attributes = {};
  bool for_cpu_only = false;               // too much work for the emulator, or not for CUDA
  std::optional<std::string> kernel = {};  // of convolution, forced where it can serve
  bool for_cuda_only = false;
};

// Every target, on shapes drawn from the seed.
std::vector<Check> random_checks(Index seed);

Check random_loop(Random& random);
Check random_chain(Random& random);
Check random_product_chain(Random& random);
Check random_resize(Random& random);

// With shapes, types, attributes or indices changed at random, so that it may or may not be valid.
Check mutated(Check check, Random& random);
// With shapes near the limit on sizes, and no values.
Check enlarged(Check check, Random& random);

}  // namespace gradops::testing
