// The CUDA backend: its planning, which needs no GPU, and its entry points.
#pragma once

#include "common/element.h"
#include "common/operations.h"

namespace gradops::cuda {

struct Device {
  void* stream;
  Element element;
  // XLA's buffer for partial results. Any size gives right answers: a launch is planned to fit what
  // it gets, so a stored program keeps working when a later release would ask for more.
  void* workspace;
  Index workspace_bytes;
};

struct Plan {
  const char* kernel;
  Index workspace_bytes;  // that it would like
};

Plan plan(const Operation& operation, Element element);

// Only enqueues: no allocation and no synchronisation. Returns the kernel's name.
const char* run_on_device(const Operation& operation, const Device& device);

// Whether a target's last result is its workspace.
bool takes_workspace(const char* target);

}  // namespace gradops::cuda
