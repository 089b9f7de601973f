// The launchers of pools and patches.
#pragma once

#include "cuda/device.h"
#include "ops/pool/call.h"

namespace gradops::cuda {

// The common windows, which are compiled in: see cuda/stencil.h.
bool has_stencil(const PoolCall& call, Element element);
void launch_stencil(const PoolCall& call, const Device& device);
// Large windows that are too few to fill a GPU, so that several threads share each.
bool shares_windows(const PoolCall& call);
void launch_shared_windows(const PoolCall& call, const Device& device);
// All the rest.
void launch_pool(const PoolCall& call, const Device& device);
void launch_im2col(const PoolCall& call, const Device& device);

}  // namespace gradops::cuda
