// How a family offers a target on the CPU.
#pragma once

#include "common/handler.h"
#include "cpu/runtime/estimate.h"
#include "cpu/runtime/machine.h"
#include "cpu/runtime/pages.h"
#include "cpu/runtime/parallel_for.h"

namespace gradops {

struct Host {
  const Isa& isa;
  ThreadPool pool;
  Index work_per_thread = kWorkPerThread;
  Index execution = 0;        // tells apart the runs of XLA's programs
  bool advises_pages = true;  // false if results may lie in another handler's scratch

  Machine machine(Element element) const { return {isa, element, pool.threads, work_per_thread}; }
};

// Registers the target. Returns true, so that a constant's initialiser can call it. A plan without
// an estimate gets that of moving the call's bytes.
template <class Op>
bool serve_on_cpu(const Target<Op>& target, Plan (*plan)(const Op&, const Machine&),
                  KernelName (*run)(const Op&, const Machine&, const ThreadPool&)) {
  add_handler<Host>(
      target.name,
      [=](const Call& call, const Host& host) {
        const Machine machine = host.machine(target.element(call));
        Plan made = plan(target.parse(call), machine);
        if (made.estimate.work.empty()) made.estimate = estimate_by_bytes(call, machine);
        return made;
      },
      [=](const Call& call, const Host& host) {
        const Machine machine = host.machine(target.element(call));
        const Op operation = target.parse(call);
        ResultPages pages(host.execution);
        for (const Buffer& result : call.results) {
          if (!host.advises_pages) break;
          pages.prepare(result.data, product(result.shape) * dtype_bytes(result.dtype));
        }
        return run(operation, machine, host.pool);
      });
  return true;
}

}  // namespace gradops
