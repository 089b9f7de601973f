// What the Python extensions have in common.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "boundary/xla_call.h"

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

inline void define_backend(nb::module_& module, std::map<std::string, void*> handlers) {
  module.attr("version") = GRADOPS_VERSION;
  module.attr("ffi_api_version") = std::pair(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
  module.def("kernel_runs", kernel_runs);
  module.def("targets", [handlers] {
    nb::dict capsules;
    for (const auto& [name, handler] : handlers) capsules[name.c_str()] = nb::capsule(handler);
    return capsules;
  });
}

}  // namespace gradops
