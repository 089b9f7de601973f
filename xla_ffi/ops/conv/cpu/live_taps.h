// A window that is large beside its image has taps that see only padding. A call runs without
// them, on a copy of the other taps' weights.
#pragma once

#include <optional>

#include "common/box.h"
#include "common/element.h"
#include "ops/conv/call.h"

namespace gradops {

class LiveTaps {
 public:
  // Nothing if too few taps would go to repay the copy.
  static std::optional<LiveTaps> of(const ConvGeometry& whole, Element element);

  // Of the call without the other taps.
  const ConvGeometry& geometry() const { return live_; }
  Index weight_bytes() const { return live_.weight_problems * live_.weights() * bytes_; }

  void select(const void* weights, void* live) const;
  // The other taps' gradients are zero.
  void spread(const void* live, void* gradients) const;

 private:
  template <class Visit>
  void for_each_run(Visit visit) const;

  ConvGeometry whole_, live_;
  Box taps_;  // as they lie in memory
  Index bytes_;
};

}  // namespace gradops
