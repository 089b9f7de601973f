// The Python extension jax_gradops._cuda; _cuda.pyi describes it.
#include "cuda/module.h"

namespace gradops::cuda {
namespace {

const ffi::Ffi* bind(const Target& target) {
  const auto handler = [&target](void* stream, auto... parts) {
    const auto backend = [&](Call& call) { return handle(target, call, stream); };
    return serve(target, parts..., std::ref(backend));
  };
  return ffi::Ffi::Bind()
      .Ctx<ffi::PlatformStream<void*>>()
      .RemainingArgs()
      .RemainingRets()
      .Attrs()
      .To(handler, {ffi::Traits::kCmdBufferCompatible})
      .release();
}

}  // namespace
}  // namespace gradops::cuda

NB_MODULE(_cuda, module) {
  using namespace gradops;
  cuda::define_cuda_backend(module, entry_points<cuda::bind>());
}
