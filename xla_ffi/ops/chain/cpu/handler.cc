// Chains on the CPU. A task is a slice of the bands, and runs the links' own handlers on one
// thread.
#include <atomic>
#include <exception>

#include "common/lists.h"
#include "cpu/reduce/sliced_sum.h"
#include "cpu/runtime/backend.h"
#include "cpu/runtime/scratch.h"
#include "cpu/runtime/slices.h"
#include "ops/chain/cpu/band.h"
#include "ops/chain/targets.h"

namespace gradops {
namespace {

Handler<Host>& handler_of(const Link& link) {
  return *find_handler<Host>(kLinkTargets[static_cast<int>(link.kind)]);
}

Host host_of_links(const Machine& machine) {
  return {.isa = machine.isa, .pool = {1, {}}, .advises_pages = false};
}

struct Layout {
  explicit Layout(const ChainCall& chain) : in_band(chain.arrays.size()), slices(in_band) {
    std::vector<Index> bytes(chain.arrays.size());
    // All images are cut alike, and the last band has no fewer of them than any other.
    for (Index n = chain.bands - max(chain.bands / chain.images, 1); n < chain.bands; ++n) {
      const Band band(chain, n);
      for (Index i = 0; i < std::ssize(bytes); ++i) {
        bytes[i] = max(bytes[i], band.bytes_of(i, band.rows_of(i)));
      }
    }
    for (const Link& link : chain.links) {
      for (const Index i : link.results) {
        const bool is_sum = chain.arrays[i].cut == Cut::kWhole;
        if (is_sum) sums.push_back(i), slices[i] = shared.add(chain.slices * bytes[i]);
        if (is_sum || chain.arrays[i].is_inner)
          written.push_back(i), in_band[i] = own.add(bytes[i]);
      }
    }
  }

  std::vector<Index> sums, written;  // the latter to scratch
  std::vector<Region> in_band, slices;
  ScratchLayout shared, own;
};

// Has each link check and plan its call for one band. Returns the most scratch that any needs.
Index plan_links(const ChainCall& chain, const Machine& machine) {
  const Band band(chain, chain.bands - 1);
  const std::vector<void*> nowhere(chain.arrays.size());
  Index bytes = 0;
  for (const Link& link : chain.links) {
    const LinkCall call(band, link, list_of(nowhere));
    bytes = max(bytes, handler_of(link).plan(call, host_of_links(machine)).scratch_bytes);
  }
  return bytes;
}

Plan plan(const ChainCall& chain, const Machine& machine) {
  const Index of_links = plan_links(chain, machine), workers = min(machine.threads, chain.slices);
  const Layout layout(chain);
  return {"chain", {}, chain.slices, layout.shared.bytes + workers * (layout.own.bytes + of_links)};
}

// Returns whether any loop was interpreted.
bool run_slice(const ChainCall& chain, const Layout& layout, const Host& host, Index slice,
               std::byte* shared, std::byte* scratch) {
  bool is_interpreted = false;
  std::vector<void*> places(chain.arrays.size());
  const auto total_of = [&](Index sum) {
    return layout.slices[sum].in<float>(shared) + slice * product(chain.arrays[sum].buffer.shape);
  };
  const Range bands = Slices{chain.slices, chain.bands}.tiles_of(slice);
  for (Index number = bands.begin; number < bands.end; ++number) {
    for (const Index i : layout.written) places[i] = layout.in_band[i].in<std::byte>(scratch);
    if (number == bands.begin) {
      for (const Index sum : layout.sums) places[sum] = total_of(sum);
    }
    const Band band(chain, number);
    for (const Link& link : chain.links) {
      LinkCall call(band, link, list_of(places));
      is_interpreted |= std::string_view(handler_of(link).run(call, host)) == "interpreted_loop";
    }
    for (const Index sum : number == bands.begin ? List<Index>{} : list_of(layout.sums)) {
      float* const __restrict total = total_of(sum);
      const float* const __restrict terms = static_cast<float*>(places[sum]);
      const Index size = product(chain.arrays[sum].buffer.shape);
      for (Index i = 0; i < size; ++i) total[i] += terms[i];
    }
  }
  return is_interpreted;
}

KernelName run(const ChainCall& chain, const Machine& machine, const ThreadPool& pool) {
  const Layout layout(chain);
  const Index workers = min(machine.threads, chain.slices);
  // So a wrong shape is refused before much memory is taken for it.
  if (max(layout.shared.bytes, layout.own.bytes) > 8 * kMiB) plan_links(chain, machine);
  const Scratch scratch(layout.shared.bytes, layout.own.bytes, workers);
  const Host host = host_of_links(machine);
  std::atomic<bool> is_interpreted = false, has_failed = false;
  std::exception_ptr failure;
  parallel_for(pool, workers, chain.slices, [&](Index slice, Index worker) {
    // A task must not throw, but a link may refuse its call or lack memory.
    try {
      if (run_slice(chain, layout, host, slice, scratch.shared(), scratch.of_worker(worker))) {
        is_interpreted = true;
      }
    } catch (...) {
      if (!has_failed.exchange(true)) failure = std::current_exception();
    }
  });
  if (failure) std::rethrow_exception(failure);
  for (const Index sum : layout.sums) {
    const Buffer& result = chain.arrays[sum].buffer;
    add_slices(layout.slices[sum].in<float>(scratch.shared()), 1, chain.slices,
               product(result.shape), result.data, machine, pool);
  }
  return is_interpreted ? "interpreted_chain" : "chain";
}

[[maybe_unused]] const bool kRegistered = serve_on_cpu(kChain, plan, run);

}  // namespace
}  // namespace gradops
