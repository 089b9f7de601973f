// Which pixels a pool reads for each result, one axis at a time.
#pragma once

#include "cpu/pool_plans.h"

namespace gradops {

class PoolAxisSpans {
 public:
  PoolAxisSpans() = default;
  // A winner's code is the sum over the axes of its tap times `tap_code`.
  PoolAxisSpans(const Axis& axis, Index tap_code, bool count_padding);

  // The inputs of each of these outputs. The strides are left for the caller.
  PoolAxis windows(Range outputs, Span* storage) const;
  // The outputs whose windows hold each of these inputs.
  PoolAxis covers(Range inputs, Span* storage) const;
  // All outputs whose windows may hold one of these inputs.
  Range outputs_near(Range inputs) const;
  Index most_outputs_near(Index inputs) const;

 private:
  Range taps_within(Index start, Index begin, Index end) const;
  Span cover(Index input) const;

  Axis axis_;
  Index readable_;  // inputs beyond this are cropped away
  Index tap_code_;
  bool count_padding_;
  Index tap_period_, output_period_;  // between the windows that hold one input
};

}  // namespace gradops
