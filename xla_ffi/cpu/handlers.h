// The FFI targets. A released target keeps its name and attributes: changes get a new version.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "common/arithmetic.h"

namespace gradops {

struct Target {
  const char* name;
  void* handler;
};

std::vector<Target> conv_targets();
std::vector<Target> pool_targets();

// Of the XLA headers that the handlers were built with.
std::pair<int, int> ffi_api_version();

// How many calls each kernel has served, keyed "<target>/<kernel>".
std::map<std::string, Index> kernel_runs();

}  // namespace gradops
