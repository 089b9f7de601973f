// A call as Python describes it in order to ask for its plan.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "common/call.h"

namespace gradops {

namespace nb = nanobind;

// The enumerator at the place that `name` has in `names`.
template <class Enum>
Enum parse_name(const char* what, const std::string& name,
                std::initializer_list<const char*> names) {
  const auto found = std::find(names.begin(), names.end(), name);
  require(found != names.end(), "unknown ", what, " '", name, "'");
  return static_cast<Enum>(found - names.begin());
}

// A call that has shapes and types but no data.
class DescribedCall final : public Call {
 public:
  using Arrays = std::vector<std::pair<std::vector<Index>, std::string>>;

  // The arrays must outlive this.
  DescribedCall(const Arrays& operand_types, const Arrays& result_types, nb::dict attributes)
      : attributes_(attributes) {
    describe(operand_types, operands);
    describe(result_types, results);
  }

  Shape integers(const char* name) const override {
    const auto& values = lists_[name] = attribute<std::vector<Index>>(name);
    return {values.data(), std::ssize(values)};
  }
  Index integer(const char* name) const override { return attribute<Index>(name); }
  double real(const char* name) const override { return attribute<double>(name); }
  bool flag(const char* name) const override { return attribute<bool>(name); }
  bool has(const char* name) const override { return attributes_.contains(name); }

 private:
  static void describe(const Arrays& arrays, std::vector<Buffer>& buffers) {
    for (const auto& [shape, name] : arrays) {
      const auto dtype = parse_name<DType>(
          "dtype", name, {"float32", "float64", "bfloat16", "float16", "uint8", "int32", "bool"});
      buffers.push_back({nullptr, {shape.data(), std::ssize(shape)}, dtype});
    }
  }

  template <class T>
  T attribute(const char* name) const {
    T value{};
    require(attributes_.contains(name) && nb::try_cast(attributes_[name], value), name,
            " is missing or has the wrong type");
    return value;
  }

  nb::dict attributes_;
  mutable std::map<std::string, std::vector<Index>> lists_;
};

}  // namespace gradops
