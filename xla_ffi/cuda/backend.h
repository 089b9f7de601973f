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
  // The results from this one on are sums that leave through SliceOutput, and so can be wide.
  std::optional<Index> first_sum = {};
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

// With the attribute `wide_sums`, the sums are float32 and the operands are not: shards' sums can
// then be added before they are rounded. The parser is shown sums of the operands' type.
inline bool take_wide_sums(Call& call, Index first_sum) {
  if (!call.optional_flag("wide_sums")) return false;
  // The last result is the workspace.
  for (Index i = first_sum; i < std::ssize(call.results) - 1; ++i) {
    require(!call.operands.empty() && dtype_bytes(call.operands[0].dtype) == 2 &&
                call.results[i].dtype == DType::kFloat32,
            "wide_sums needs operands of a half type and a float32 result");
    call.results[i].dtype = call.operands[0].dtype;
  }
  return true;
}

inline void refuse_layout(bool is_set, const char* name) {
  require(!is_set, name,
          " is set; on CUDA only patches and 1-D depthwise layers have a choice of layout");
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
        const bool wide_sums = launcher.first_sum && take_wide_sums(call, *launcher.first_sum);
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
