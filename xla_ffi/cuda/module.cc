// The Python extension jax_gradops._cuda; _cuda.pyi describes it.
#include "boundary/module.h"

#include "cuda/backend.h"

namespace gradops::cuda {
namespace {

const ffi::Ffi* bind(Handler<Stream>& handler) {
  const auto call = [&handler](void* stream, auto... parts) {
    return serve(handler, Stream{stream}, parts...);
  };
  return ffi::Ffi::Bind()
      .Ctx<ffi::PlatformStream<void*>>()
      .RemainingArgs()
      .RemainingRets()
      .Attrs()
      .To(call, {ffi::Traits::kCmdBufferCompatible})
      .release();
}

}  // namespace
}  // namespace gradops::cuda

NB_MODULE(_cuda, module) {
  using namespace gradops;
  define_backend<cuda::Stream, cuda::bind>(module, [](Index) { return cuda::Stream{}; });
  module.def("probe", cuda::probe, nb::arg("device"));
}
