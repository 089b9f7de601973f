// The Python interface of the CUDA backend, which the tests' emulator offers too.
#pragma once

#include "boundary/module.h"
#include "cuda/handler.h"

namespace gradops::cuda {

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
          "dtype", name, {"float32", "float64", "bfloat16", "float16", "uint8", "int32"});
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

inline void define_cuda_backend(nb::module_& module, std::map<std::string, void*> handlers) {
  using namespace nb::literals;
  define_backend(module, handlers);
  const auto plan_call = [](const std::string& name, const DescribedCall::Arrays& operands,
                            const DescribedCall::Arrays& results, nb::dict attributes) {
    const Target* const target =
        std::find_if(std::begin(kTargets), std::end(kTargets),
                     [&](const Target& known) { return known.name == name; });
    require(target != std::end(kTargets), "unknown target '", name, "'");
    const DescribedCall call(operands, results, attributes);
    const Element element = call.element();
    const Plan made = plan(target->parse(call), element);
    return std::pair(std::string(made.kernel),
                     takes_workspace(target->name) ? nb::cast(made.workspace_bytes) : nb::none());
  };
  module.def("plan", plan_call, "target"_a, "operands"_a, "results"_a, "attributes"_a);
}

}  // namespace gradops::cuda
