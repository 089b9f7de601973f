// The Python interface that every backend has.
#pragma once

#include "boundary/described_call.h"
#include "boundary/xla_call.h"

namespace gradops {

// Calls served, keyed "<target>/<kernel>".
template <class Context>
std::map<std::string, Index> count_calls() {
  std::map<std::string, Index> counts;
  for (const Handler<Context>& handler : handlers<Context>()) {
    handler.counts.for_each([&](KernelName kernel, Index calls) {
      counts[std::string(handler.target) + "/" + kernel] += calls;
    });
  }
  return counts;
}

// context_for(threads) gives the context in which calls are planned.
template <class Context, const ffi::Ffi* (*kBind)(Handler<Context>&)>
void define_backend(nb::module_& module, Context (*context_for)(Index)) {
  using namespace nb::literals;
  module.attr("version") = GRADOPS_VERSION;
  module.attr("ffi_api_version") = std::pair(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
  module.def("kernel_runs", count_calls<Context>);
  module.def("targets", [] {
    nb::dict capsules;
    for (const auto& [name, entry] : entry_points<Context, kBind>()) {
      capsules[name.c_str()] = nb::capsule(entry);
    }
    return capsules;
  });
  const auto plan = [context_for](const std::string& target, const DescribedCall::Arrays& operands,
                                  const DescribedCall::Arrays& results, nb::dict attributes,
                                  Index threads) {
    const Handler<Context>* const handler = find_handler<Context>(target);
    require(handler != nullptr, "unknown target '", target, "'");
    const Plan made =
        handler->plan(DescribedCall(operands, results, attributes), context_for(threads));
    return std::tuple(std::string(made.kernel), made.workspace_bytes, made.tasks,
                      made.scratch_bytes, made.estimate.nanoseconds, made.estimate.work);
  };
  module.def("plan", plan, "target"_a, "operands"_a, "results"_a, "attributes"_a, "threads"_a = 1);
}

}  // namespace gradops
