// Finds out whether a GPU can run the kernels, which are all built for the same architectures.
#include <future>

#include "cuda/launch.h"

namespace gradops::cuda {
namespace {

struct Nothing {
  [[maybe_unused]] static constexpr int kThreads = kWarp;
  GRADOPS_DEVICE void operator()(Index) const {}
};

}  // namespace

std::string probe(int device) {
  // On a thread of its own, so that the caller's current device stays what it is.
  return std::async(std::launch::async, [device] { return obstacle_to<Nothing>(device); }).get();
}

}  // namespace gradops::cuda
