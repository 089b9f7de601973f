#include "cpu/pool_spans.h"

#include <numeric>

namespace gradops {

PoolAxisSpans::PoolAxisSpans(const Axis& axis, Index tap_code, bool count_padding)
    : axis_(axis),
      readable_(axis.input + min(axis.high, 0)),
      tap_code_(tap_code),
      count_padding_(count_padding),
      tap_period_(axis.stride / std::gcd(axis.stride, axis.dilation)),
      output_period_(axis.dilation / std::gcd(axis.stride, axis.dilation)) {}

// The taps of the window at `start` that fall in [begin, end).
Range PoolAxisSpans::taps_within(Index start, Index begin, Index end) const {
  const Index first =
      start >= begin ? 0 : min(ceil_div(begin - start, axis_.dilation), axis_.window);
  if (start + axis_.extent() <= end) return {first, axis_.window};
  return {first, max(first, ceil_div(end - start, axis_.dilation))};
}

PoolAxis PoolAxisSpans::windows(Range outputs, Span* storage) const {
  for (Index o = outputs.begin; o < outputs.end; ++o) {
    const Index start = o * axis_.stride - axis_.low;
    const Range taps = taps_within(start, 0, readable_);
    const Range counted =
        count_padding_ ? taps_within(start, start, axis_.input + axis_.high) : taps;
    storage[o - outputs.begin] = {
        .first = taps.size() > 0 ? start + taps.begin * axis_.dilation : 0,
        .count = taps.size(),
        .code = taps.begin * tap_code_,
        .cells = static_cast<double>(max(counted.size(), 1))};
  }
  return {{storage, outputs.size()}, min(axis_.dilation, axis_.input), tap_code_, 0, 0};
}

Span PoolAxisSpans::cover(Index input) const {
  const Span none{0, 0, 0, 1};
  if (input >= readable_) return none;
  const Range near = outputs_near({input, input + 1});
  // The windows that hold the input recur every output_period_ outputs.
  for (Index o = near.begin; o < min(near.end, near.begin + output_period_); ++o) {
    const Index reach = input + axis_.low - o * axis_.stride;
    if (reach % axis_.dilation != 0) continue;
    return {o, ceil_div(near.end - o, output_period_), reach / axis_.dilation * tap_code_, 1};
  }
  return none;
}

PoolAxis PoolAxisSpans::covers(Range inputs, Span* storage) const {
  // Away from the edges, a stride further on is the same one output further on. That saves the
  // divisions, which would otherwise outweigh the pooling of a few channels.
  const Range inner{axis_.extent() - 1 - axis_.low + axis_.stride,
                    min(readable_, axis_.output * axis_.stride - axis_.low)};
  for (Index i = inputs.begin; i < inputs.end; ++i) {
    Span* const span = storage + (i - inputs.begin);
    if (i - axis_.stride >= inputs.begin && inner.begin <= i && i < inner.end) {
      *span = span[-axis_.stride];
      span->first += span->count > 0;
    } else {
      *span = cover(i);
    }
  }
  const Index code_step = -min(tap_period_, axis_.window) * tap_code_;
  return {{storage, inputs.size()}, min(output_period_, axis_.output), code_step, 0, 0};
}

Range PoolAxisSpans::outputs_near(Range inputs) const {
  const Index first = ceil_div(inputs.begin + axis_.low - axis_.extent() + 1, axis_.stride);
  const Index last = floor_div(inputs.end - 1 + axis_.low, axis_.stride);
  const Index begin = clamp(first, 0, axis_.output);
  return {begin, clamp(last + 1, begin, axis_.output)};
}

Index PoolAxisSpans::most_outputs_near(Index inputs) const {
  return min(axis_.output, ceil_div(inputs + axis_.extent() - 1, axis_.stride));
}

}  // namespace gradops
