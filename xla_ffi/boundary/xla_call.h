// What the backends share at the boundary with XLA. No exception gets past this layer.
#pragma once

#include <functional>
#include <map>
#include <string>

#include "common/targets.h"
#include "xla/ffi/api/ffi.h"

namespace gradops {

namespace ffi = xla::ffi;

// Returns the name of the kernel that it ran. It may throw.
using Backend = std::function<const char*(Call&)>;

ffi::Error serve(const Target& target, ffi::RemainingArgs args, ffi::RemainingRets rets,
                 ffi::Dictionary attributes, const Backend& backend);

// How many calls each kernel has served, keyed "<target>/<kernel>".
std::map<std::string, Index> kernel_runs();

// Target name -> XLA_FFI_Handler*, for handlers that kBind makes on first use.
template <const ffi::Ffi* (*kBind)(const Target&)>
std::map<std::string, void*> entry_points() {
  const auto entry = []<size_t kTarget>() {
    XLA_FFI_Handler* const handler = [](XLA_FFI_CallFrame* frame) {
      static const ffi::Ffi* const bound = kBind(kTargets[kTarget]);
      return bound->Call(frame);
    };
    return reinterpret_cast<void*>(handler);
  };
  return [&]<size_t... kTarget>(std::index_sequence<kTarget...>) {
    return std::map<std::string, void*>{
        {kTargets[kTarget].name, entry.template operator()<kTarget>()}...};
  }(std::make_index_sequence<std::size(kTargets)>());
}

}  // namespace gradops
