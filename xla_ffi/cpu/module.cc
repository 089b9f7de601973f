// The Python extension jax_gradops._cpu; _cpu.pyi describes it.
#include "boundary/module.h"

#include "cpu/runtime/backend.h"
#include "cpu/runtime/crew.h"
#include "cpu/runtime/recording.h"
#include "cpu/runtime/scratch.h"
#include "ops/conv/cpu/kernel_table.h"
#include "ops/loop/cpu/generated.h"

namespace gradops {
namespace {

void record(Handler<Host>& handler, Call& call, Host host, Index threads) {
  Stopwatch stopwatch(handler.target, call);
  host.pool = {.threads = threads, .schedule = {}, .stopwatch = &stopwatch};
  stopwatch.finish(handler.run(call, host));
}

const ffi::Ffi* bind(Handler<Host>& handler) {
  const auto call = [&handler](ffi::ThreadPool xla_pool, ffi::RunId run, auto... parts) {
    const auto schedule = [&](std::function<void()> task) {
      xla_pool.Schedule([task = std::move(task)] { task(); });
    };
    const ThreadPool pool{max(xla_pool.num_threads(), 1), schedule, usable_cores()};
    const Host host{current_isa(), pool, kWorkPerThread, run.run_id};
    const Index threads = recorded_threads();
    if (threads == 0) return serve(handler, host, parts...);
    return serve(handler.target, parts..., [&](Call& own) { record(handler, own, host, threads); });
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

void define_loop_functions(nb::module_& module) {
  using Arrays = DescribedCall::Arrays;
  static constexpr auto to_bytes = [](const std::string& key) {
    return nb::bytes(key.data(), key.size());
  };
  static constexpr auto to_key = [](nb::bytes key) { return std::string(key.c_str(), key.size()); };
  module.def("describe_loop", [](const Arrays& operands, const Arrays& results, nb::dict others) {
    const Isa& isa = current_isa();
    const auto [key, trace] = describe_loop(DescribedCall(operands, results, others), isa.build);
    return std::tuple(isa.name, to_bytes(key), trace);
  });
  module.def("has_loop_function", [](nb::bytes key) { return bool(find_function(to_key(key))); });
  module.def("add_loop_function", [](nb::bytes key, std::uintptr_t address) {
    add_function(to_key(key), reinterpret_cast<BodyFunction>(address));
  });
  module.def("keep_loop_functions", [](Index count) {
    nb::list dropped;
    for (const std::string& key : keep_functions(count)) dropped.append(to_bytes(key));
    return dropped;
  });
}

void define_recording(nb::module_& module) {
  module.def("waits", [](Index threads) {
    return std::pair(std::chrono::nanoseconds(kLongestSpin).count(), stay_among(threads).count());
  });
  module.def("start_recording", start_recording);
  module.def("stop_recording", [] {
    const auto [calls, wakes] = stop_recording();
    nb::list listed;
    for (const auto& [target, kernel, shapes, bytes, scratch, before, loops, after] : calls) {
      nb::list own;
      for (const auto& loop : loops) own.append(std::tuple(loop.workers, loop.before, loop.tasks));
      listed.append(nb::make_tuple(target, kernel, shapes, bytes, scratch, before, own, after));
    }
    return std::tuple(listed, wakes.costs, wakes.delays);
  });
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
  module.def("work_rates", work_rates);
  define_loop_functions(module);
  define_recording(module);
  module.def("take_scratch_peak", take_scratch_peak);
}
