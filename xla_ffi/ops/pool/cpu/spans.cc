#include "ops/pool/cpu/spans.h"

#include <algorithm>
#include <numeric>

#include "ops/pool/cpu/separable/plan.h"

namespace gradops {
namespace {

class SlidingSpans final : public AxisSpans {
 public:
  SlidingSpans(const Axis& axis, Index code_unit, bool count_padding)
      : axis_(axis),
        readable_(axis.input + min(axis.high, 0)),
        code_unit_(code_unit),
        count_padding_(count_padding),
        tap_period_(axis.stride / std::gcd(axis.stride, axis.dilation)),
        output_period_(axis.dilation / std::gcd(axis.stride, axis.dilation)) {}

  PoolAxis windows(Range outputs, Span* storage) const override {
    for (Index o = outputs.begin; o < outputs.end; ++o) {
      const Index start = o * axis_.stride - axis_.low;
      const Range taps = taps_within(start, 0, readable_);
      const Range counted =
          count_padding_ ? taps_within(start, start, axis_.input + axis_.high) : taps;
      storage[o - outputs.begin] = {
          .first = taps.size() > 0 ? start + taps.begin * axis_.dilation : 0,
          .count = taps.size(),
          .code = taps.begin * code_unit_,
          .cells = static_cast<double>(max(counted.size(), 1))};
    }
    return {{storage, outputs.size()}, min(axis_.dilation, axis_.input), code_unit_, 0, 0};
  }

  PoolAxis covers(Range inputs, Span* storage) const override {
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
    const Index code_step = -min(tap_period_, axis_.window) * code_unit_;
    return {{storage, inputs.size()}, min(output_period_, axis_.output), code_step, 0, 0};
  }

  Range outputs_near(Range inputs) const override {
    const Index first = ceil_div(inputs.begin + axis_.low - axis_.extent() + 1, axis_.stride);
    const Index last = floor_div(inputs.end - 1 + axis_.low, axis_.stride);
    const Index begin = clamp(first, 0, axis_.output);
    return {begin, clamp(last + 1, begin, axis_.output)};
  }

  Index most_outputs_near(Index inputs) const override {
    return min(axis_.output, ceil_div(inputs + axis_.extent() - 1, axis_.stride));
  }

  Range inputs_near(Range outputs) const override {
    const Index begin = clamp(outputs.begin * axis_.stride - axis_.low, 0, axis_.input);
    const Index end = (outputs.end - 1) * axis_.stride - axis_.low + axis_.extent();
    return {begin, clamp(end, begin, axis_.input)};
  }

  Index most_inputs_near(Index outputs) const override {
    return min(axis_.input, (outputs - 1) * axis_.stride + axis_.extent());
  }

 private:
  // The taps of the window at `start` that fall in [begin, end).
  Range taps_within(Index start, Index begin, Index end) const {
    const Index first =
        start >= begin ? 0 : min(ceil_div(begin - start, axis_.dilation), axis_.window);
    if (start + axis_.extent() <= end) return {first, axis_.window};
    return {first, max(first, ceil_div(end - start, axis_.dilation))};
  }

  Span cover(Index input) const {
    const Span none{0, 0, 0, 1};
    if (input >= readable_) return none;
    const Range near = outputs_near({input, input + 1});
    for (Index o = near.begin; o < min(near.end, near.begin + output_period_); ++o) {
      const Index reach = input + axis_.low - o * axis_.stride;
      const Index tap = floor_div(reach, axis_.dilation);
      if (tap * axis_.dilation != reach) continue;
      return {o, ceil_div(near.end - o, output_period_), tap * code_unit_, 1};
    }
    return none;
  }

  const Axis axis_;
  const Index readable_;  // inputs beyond this are cropped away
  const Index code_unit_;
  const bool count_padding_;
  const Index tap_period_, output_period_;  // between the windows that hold one input
};

// Output i covers the inputs that its share of the axis touches. The same rule, read the other way,
// gives the outputs that cover an input.
class AdaptiveSpans final : public AxisSpans {
 public:
  AdaptiveSpans(const Axis& axis, Index code_unit) : axis_(axis), code_unit_(code_unit) {}

  PoolAxis windows(Range outputs, Span* storage) const override {
    return spans(outputs, axis_.output, axis_.input, code_unit_, storage);
  }
  PoolAxis covers(Range inputs, Span* storage) const override {
    return spans(inputs, axis_.input, axis_.output, 0, storage);
  }
  Range outputs_near(Range inputs) const override {
    return touched(inputs, axis_.input, axis_.output);
  }
  Index most_outputs_near(Index inputs) const override {
    return min(axis_.output, outputs_near({0, inputs}).end + 1);
  }

  Range inputs_near(Range outputs) const override {
    return touched(outputs, axis_.output, axis_.input);
  }
  Index most_inputs_near(Index outputs) const override {
    return min(axis_.input, inputs_near({0, outputs}).end + 1);
  }

 private:
  // The cells, of `to`, that these cells, of `from`, overlap.
  static Range touched(Range cells, Index from, Index to) {
    if (from >> 31 == 0 && to >> 31 == 0) {
      return {floor_div(cells.begin * to, from), ceil_div(cells.end * to, from)};
    }
    using Wide = unsigned __int128;
    return {static_cast<Index>(Wide(cells.begin) * to / from),
            static_cast<Index>((Wide(cells.end) * to + from - 1) / from)};
  }

  static PoolAxis spans(Range cells, Index from, Index to, Index code_unit, Span* storage) {
    for (Index i = cells.begin; i < cells.end; ++i) {
      const Range span = touched({i, i + 1}, from, to);
      storage[i - cells.begin] = {span.begin, span.size(), span.begin * code_unit,
                                  static_cast<double>(max(span.size(), 1))};
    }
    return {{storage, cells.size()}, 1, code_unit, 0, 0};
  }

  const Axis axis_;
  const Index code_unit_;
};

}  // namespace

UniformWindows find_uniform_windows(const PoolTile& tile, bool backward, Index lanes) {
  double cells = 1;
  for (const PoolAxis& axis : tile.axes)
    cells *= axis.spans.size == 0 ? 0 : std::ranges::max(axis.spans, {}, &Span::count).count;
  if (cells > kMostListedCells) return {};
  const PoolAxis& axis = tile.axes[kWidth];
  const Index channels = tile.channels;
  if (axis.source_stride != channels || axis.result_stride != channels) return {};
  for (Index stride : {1, 2}) {
    const Index period = backward ? stride : 1, shift = backward ? 1 : stride;
    if (axis.spans.size * channels < period * lanes || (stride > 1 && channels > 1)) break;
    const auto recurs = [&](Index i) {
      const Span &a = axis.spans[i], &b = axis.spans[i + period];
      if (a.count == 0) return b.count == 0 && a.cells == b.cells;
      return b.first == a.first + shift && b.count == a.count && b.code == a.code &&
             b.cells == a.cells;
    };
    Range places{(axis.spans.size - period) / 2, (axis.spans.size + period) / 2};
    while (places.begin > 0 && recurs(places.begin - 1)) --places.begin;
    while (places.end < axis.spans.size && recurs(places.end - period)) ++places.end;
    places.end -= places.size() % period;
    if (places.size() > period && places.size() * channels >= period * lanes)
      return {places, stride};
  }
  return {};
}

double counted_cells(const Axis& axis, Index output, bool count_padding) {
  Span span;
  SlidingSpans(axis, 1, count_padding).windows({output, output + 1}, &span);
  return span.cells;
}

std::unique_ptr<AxisSpans> sliding_spans(const Axis& axis, Index code_unit, bool count_padding) {
  return std::make_unique<SlidingSpans>(axis, code_unit, count_padding);
}

std::unique_ptr<AxisSpans> adaptive_spans(const Axis& axis, Index code_unit) {
  return std::make_unique<AdaptiveSpans>(axis, code_unit);
}

}  // namespace gradops
