// A call on the CUDA backend, from XLA's buffers to the launches.
#pragma once

#include "common/targets.h"
#include "cuda/device.h"

namespace gradops::cuda {

// Takes the workspace, if the target has one, off the call's results. Returns the kernel's name.
inline const char* handle(const Target& target, Call& call, void* stream) {
  Device device{stream, call.element(), nullptr, 0};
  if (takes_workspace(target.name)) {
    require(call.results.size() == 2, "got ", call.results.size(),
            " results; the second must be a workspace");
    const Buffer workspace = call.results.back();
    call.results.pop_back();
    check_shape("workspace", workspace.shape, 1, 2);
    require(workspace.dtype == DType::kUInt8, "workspace has dtype ", workspace.dtype,
            "; it must have uint8");
    device.workspace = workspace.data;
    device.workspace_bytes = product(workspace.shape);
  }
  const Operation operation = target.parse(call);
  const auto* const pool = std::get_if<PoolCall>(&operation);
  for (const char* layout : {"channels_first", "filters_first"}) {
    require(!call.optional_flag(layout) || (pool && pool->channels_first), layout,
            " is set; on CUDA only patches have a choice of layout");
  }
  return run_on_device(operation, device);
}

}  // namespace gradops::cuda
