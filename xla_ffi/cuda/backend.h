// How a family offers a target on CUDA. Planning needs no GPU.
#pragma once

#include "common/handler.h"
#include "cuda/split.h"

namespace gradops::cuda {

struct Stream {
  void* handle;
};

template <class Op>
struct Launcher {
  KernelName (*choose)(const Op&, Element);
  // Only enqueues: no allocation and no synchronisation. The workspace has room for `slices`.
  void (*launch)(const Op&, Index slices, const Device&);
  // Null unless the target takes a workspace, as its last result.
  Split (*split)(const Op&, Element) = nullptr;
  // Whether its one result is a sum that leaves through SliceOutput, and so can be a wide one.
  bool sums = false;
};

// Takes the workspace off the call's results.
inline void take_workspace(Call& call, Device& device) {
  require(call.results.size() >= 2, "got ", call.results.size(),
          " results; the last must be a workspace");
  const Buffer workspace = call.results.back();
  call.results.pop_back();
  check_shape("workspace", workspace.shape, 1, 2);
  require(workspace.dtype == DType::kUInt8, "workspace has dtype ", workspace.dtype,
          "; it must have uint8");
  call.has_workspace = true;
  device.workspace = workspace.data;
  device.workspace_bytes = product(workspace.shape);
}

// With the attribute `wide_sums`, the result is float32 and the operands are not: shards' sums can
// then be added before they are rounded. The parser is shown a result of the operands' type.
inline bool take_wide_sums(Call& call) {
  if (!call.optional_flag("wide_sums")) return false;
  require(!call.operands.empty() && !call.results.empty() &&
              dtype_bytes(call.operands[0].dtype) == 2 && call.results[0].dtype == DType::kFloat32,
          "wide_sums needs operands of a half type and a float32 result");
  call.results[0].dtype = call.operands[0].dtype;
  return true;
}

inline void refuse_layout(bool is_set, const char* name) {
  require(!is_set, name, " is set; on CUDA only patches have a choice of layout");
}

// Registers the target. Returns true, so that a constant's initialiser can call it.
template <class Op>
bool serve_on_cuda(const Target<Op>& target, Launcher<Op> launcher) {
  add_handler<Stream>(
      target.name,
      [=](const Call& call, const Stream&) {
        const Element element = target.element(call);
        const Op operation = target.parse(call);
        Plan plan{launcher.choose(operation, element)};
        if (launcher.split)
          plan.workspace_bytes = launcher.split(operation, element).workspace_bytes();
        return plan;
      },
      [=](Call& call, const Stream& stream) {
        const bool wide_sums = launcher.sums && take_wide_sums(call);
        Device device{stream.handle, target.element(call), nullptr, 0, wide_sums};
        if (launcher.split) take_workspace(call, device);
        const Op operation = target.parse(call);
        const Split split =
            launcher.split ? launcher.split(operation, device.element) : Split{1, 0};
        launcher.launch(operation, split.count_within(device.workspace_bytes), device);
        return launcher.choose(operation, device.element);
      });
  return true;
}

}  // namespace gradops::cuda
