// The Python extension jax_gradops._cpu; _cpu.pyi describes it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "common/check.h"
#include "cpu/conv.h"
#include "cpu/tile_size.h"
#include "cpu/xla_boundary.h"

namespace gradops {
namespace {

namespace nb = nanobind;
using Sizes = std::vector<Index>;

// The enumerator at the place that `name` has in `names`.
template <class Enum>
Enum parse(const char* what, const std::string& name, std::initializer_list<const char*> names) {
  const auto found = std::find(names.begin(), names.end(), name);
  require(found != names.end(), "unknown ", what, " '", name, "'");
  return static_cast<Enum>(found - names.begin());
}

nb::dict targets() {
  nb::dict capsules;
  for (const auto& [name, entry] : xla_entry_points()) capsules[name.c_str()] = nb::capsule(entry);
  return capsules;
}

std::vector<std::string> isa_names() {
  std::vector<std::string> names;
  for (const Isa* isa : runnable_isas()) names.push_back(isa->name);
  return names;
}

void set_isa(const std::string& name) {
  for (const Isa* isa : runnable_isas()) {
    if (isa->name == name) return select_isa(*isa);
  }
  require(false, "this machine cannot run the instruction set '", name, "'");
}

std::tuple<std::string, Index, Index> plan_conv(const std::string& conv_pass,
                                                const std::string& dtype, const Sizes& x,
                                                const Sizes& w, const Sizes& y, const Sizes& stride,
                                                const Sizes& dilation, const Sizes& low,
                                                const Sizes& high, Index groups, Index threads) {
  const auto pass = parse<ConvPass>("pass", conv_pass, {"forward", "input_grad", "weight_grad"});
  const auto element =
      parse<Element>("dtype", dtype, {"float32", "float64", "bfloat16", "float16"});
  const ConvGeometry geometry = conv_geometry(
      pass, list_of(x), list_of(w), list_of(y),
      {{}, list_of(stride), list_of(dilation), list_of(low), list_of(high), {}}, groups);
  const ConvSummary summary =
      describe_conv(geometry, pass, {current_isa(), element, max(threads, 1)});
  return {summary.kernel, summary.tasks, summary.scratch_bytes};
}

}  // namespace
}  // namespace gradops

NB_MODULE(_cpu, module) {
  using namespace gradops;
  using namespace nanobind::literals;
  module.attr("version") = GRADOPS_VERSION;
  module.attr("ffi_api_version") = ffi_api_version();
  module.def("targets", targets);
  module.def("isas", isa_names);
  module.def("isa", [] { return current_isa().name; });
  module.def("set_isa", set_isa, "name"_a);
  module.def("plan_conv", plan_conv, "conv_pass"_a, "dtype"_a, "x_shape"_a, "w_shape"_a,
             "y_shape"_a, "stride"_a, "dilation"_a, "padding_low"_a, "padding_high"_a, "groups"_a,
             "threads"_a);
  module.def("kernel_runs", kernel_runs);
  module.def("take_scratch_peak", take_scratch_peak);
}
