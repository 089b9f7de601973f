// The test-only Python extension _emulator: jax_gradops._cuda's interface, with handlers for XLA's
// CPU platform that emulate the CUDA kernels.
#include "boundary/module.h"

#include "cuda/launch.h"
#include "cuda/pack.h"

namespace gradops::emulator {
namespace {

const ffi::Ffi* bind(Handler<cuda::Stream>& handler) {
  const auto call = [&handler](auto... parts) {
    return serve(handler.target, parts...,
                 [&](Call& call) { handler.counts.add(run(handler, call)); });
  };
  return ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs().To(call).release();
}

// A planted fault for any backend: it leaves its result as XLA allocated it.
XLA_FFI_DEFINE_HANDLER(
    kWritesNothing, [](ffi::RemainingRets) { return ffi::Error::Success(); },
    ffi::Ffi::Bind().RemainingRets());

// Reverses 64 floats through shared memory, with the fault that it is asked to have.
struct Planted {
  enum Fault {
    kNone,
    kMissingBarrier,
    kDivergentBarrier,
    kOverread,
    kOverwrite,
    kMisaligned,
    kUnwritten,
    kDivergentShuffle
  };
  static constexpr int kThreads = 64;
  struct Shared {
    float values[kThreads];
  };
  Fault fault;
  const float* from;
  float* to;

  void operator()(Index, Shared& shared) const {
    const int thread = thread_index();
    if (fault == kMisaligned) cuda::read<4>(from + 1);
    if (fault == kDivergentShuffle && thread % 2) cuda::shuffle_xor(thread, 1);
    shared.values[thread] = cuda::read<1>(from + thread + (fault == kOverread))[0];
    if (fault != kMissingBarrier && (fault != kDivergentBarrier || thread > 0)) barrier();
    if (fault == kUnwritten && thread == 0) return;
    cuda::write(to + thread + (fault == kOverwrite),
                cuda::Pack<float, 1>{shared.values[kThreads - 1 - thread]});
  }
};

std::vector<float> run_planted(const std::string& name, std::vector<float> values) {
  const auto fault =
      parse_name<Planted::Fault>("fault", name,
                                 {"none", "missing barrier", "divergent barrier", "overread",
                                  "overwrite", "misaligned", "unwritten", "divergent shuffle"});
  const Index size = std::ssize(values);
  require(size == Planted::kThreads, "the planted kernel takes 64 values");
  // The gaps keep a stray access from landing in the other array.
  values.resize(4 * size);
  DescribedCall call({}, {}, nb::dict());
  call.operands = {{values.data(), {&size, 1}, DType::kFloat32}};
  call.results = {{values.data() + 2 * size, {&size, 1}, DType::kFloat32}};
  with_buffers(call, [&] {
    cuda::launch({}, Planted{fault, values.data(), values.data() + 2 * size}, 1);
    return "planted";
  });
  return {values.begin() + 2 * size, values.begin() + 3 * size};
}

}  // namespace
}  // namespace gradops::emulator

NB_MODULE(_emulator, module) {
  using namespace gradops;
  using namespace nanobind::literals;
  define_backend<cuda::Stream, emulator::bind>(module, [](Index) { return cuda::Stream{}; });
  module.def("probe", cuda::probe, "device"_a);
  const emulator::Settings usual;
  module.def(
      "configure",
      [](bool reversed, Index most_grid_blocks, Index largest_narrow_index, Index wanted_threads,
         Index skipped_barrier) {
        emulator::settings() = {reversed, most_grid_blocks, largest_narrow_index, wanted_threads,
                                skipped_barrier};
      },
      "reversed"_a = usual.reversed, "most_grid_blocks"_a = usual.most_grid_blocks,
      "largest_narrow_index"_a = usual.largest_narrow_index,
      "wanted_threads"_a = usual.wanted_threads, "skipped_barrier"_a = usual.skipped_barrier);
  module.attr("writes_nothing") = nb::capsule(reinterpret_cast<void*>(emulator::kWritesNothing));
  module.def("run_planted", emulator::run_planted, "fault"_a, "values"_a);
}
