// The Python extension jax_gradops._cpu; _cpu.pyi describes it.
#include "boundary/module.h"

#include "cpu/runtime/backend.h"
#include "cpu/runtime/scratch.h"
#include "ops/conv/cpu/kernel_table.h"
#include "ops/loop/cpu/steps.h"

namespace gradops {
namespace {

const ffi::Ffi* bind(Handler<Host>& handler) {
  const auto call = [&handler](ffi::ThreadPool xla_pool, ffi::RunId run, auto... parts) {
    const ThreadPool pool{max(xla_pool.num_threads(), 1), [&](std::function<void()> task) {
                            xla_pool.Schedule([task = std::move(task)] { task(); });
                          }};
    return serve(handler, Host{current_isa(), pool, kWorkPerThread, run.run_id}, parts...);
  };
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .Ctx<ffi::RunId>()
      .RemainingArgs()
      .RemainingRets()
      .Attrs()
      .To(call)
      .release();
}

Host planning_host(Index threads) { return {current_isa(), {max(threads, 1), {}}}; }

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

}  // namespace
}  // namespace gradops

NB_MODULE(_cpu, module) {
  using namespace gradops;
  using namespace nanobind::literals;
  define_backend<Host, bind>(module, planning_host);
  module.def("isas", isa_names);
  module.def("isa", [] { return current_isa().name; });
  module.def("vector_bytes", [] { return current_isa().vector_bytes; });
  module.def("set_isa", set_isa, "name"_a);
  module.def("conv_kernels", conv_kernel_names);
  module.def("force_conv_kernel", force_conv_kernel, "name"_a.none());
  module.def("chains_chosen", chains_chosen);
  module.def("work_rates", work_rates);
  module.def("take_scratch_peak", take_scratch_peak);
}
