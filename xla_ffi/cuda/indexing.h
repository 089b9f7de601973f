// Index arithmetic without division, which a GPU has no instruction for.
#pragma once

#include <numeric>

#include "common/window.h"
#include GRADOPS_CUDA_PLATFORM

namespace gradops::cuda {

template <class I>
GRADOPS_DEVICE I smaller(I a, I b) {
  return a < b ? a : b;
}
template <class I>
GRADOPS_DEVICE I larger(I a, I b) {
  return a < b ? b : a;
}
template <class I>
GRADOPS_DEVICE bool within(I position, I size) {
  return static_cast<std::make_unsigned_t<I>>(position) <
         static_cast<std::make_unsigned_t<I>>(size);
}

// Divides numbers that are not negative, by multiplying with a scaled reciprocal.
template <class I>
struct Divider {
  using Unsigned = std::make_unsigned_t<I>;
  I divisor;
  Unsigned reciprocal;
  int shift = 0;

  // Zero counts as one: an empty axis has no items to divide. Each of hundreds of launches makes
  // dozens of these, which would take long to compile inline.
  [[gnu::noinline]] Divider(Index by = 1) : divisor(static_cast<I>(max(by, 1))) {
    while ((Unsigned{1} << shift) < static_cast<Unsigned>(divisor)) ++shift;
    const unsigned __int128 excess = (Unsigned{1} << shift) - divisor;
    reciprocal = static_cast<Unsigned>((excess << (8 * sizeof(I))) / divisor + 1);
  }

  GRADOPS_DEVICE I floor(I n) const {
    const auto bits = static_cast<Unsigned>(n);
    return static_cast<I>((multiply_high(bits, reciprocal) + bits) >> shift);
  }
  // Zero for a negative number.
  GRADOPS_DEVICE I ceil(I n) const { return n <= 0 ? 0 : floor(n - 1) + 1; }
  // Takes the fastest-changing coordinate off a flat index.
  GRADOPS_DEVICE I take(I& flat) const {
    const I whole = flat;
    flat = floor(whole);
    return whole - flat * divisor;
  }
};

// `count` pixels along an axis from `first` on, and the tap that links the first.
template <class I>
struct Span {
  I first, count, tap;
};

// Tap j of output o reads input o * stride + j * dilation - low.
template <class I>
struct WindowAxis {
  Divider<I> input, output, window, stride, dilation;
  I inputs, outputs;  // unlike the dividers, these may be zero
  I low, extent;
  I readable;  // inputs beyond this are cropped away
  // The windows that hold one input are output_period outputs and tap_period taps apart.
  Divider<I> output_period, tap_period;

  [[gnu::noinline]] WindowAxis(const Axis& axis)
      : input(axis.input),
        output(axis.output),
        window(axis.window),
        stride(axis.stride),
        dilation(axis.dilation),
        inputs(static_cast<I>(axis.input)),
        outputs(static_cast<I>(axis.output)),
        low(static_cast<I>(axis.low)),
        extent(static_cast<I>(axis.extent())),
        readable(static_cast<I>(axis.input + min(axis.high, 0))),
        output_period(axis.dilation / std::gcd(axis.stride, axis.dilation)),
        tap_period(axis.stride / std::gcd(axis.stride, axis.dilation)) {}

  GRADOPS_DEVICE I position(I at, I tap) const {
    return at * stride.divisor + tap * dilation.divisor - low;
  }

  // How many taps of an output lie before `end`.
  GRADOPS_DEVICE I taps_before(I at, I end) const {
    return smaller(dilation.ceil(end - position(at, 0)), window.divisor);
  }

  // The inputs that an output reads, `dilation` apart.
  GRADOPS_DEVICE Span<I> reads(I at) const {
    const I tap = taps_before(at, 0), count = taps_before(at, readable) - tap;
    return count > 0 ? Span<I>{position(at, tap), count, tap} : Span<I>{0, 0, 0};
  }

  // The taps that land on an input, whether or not their outputs exist. The taps ascend by
  // tap_period and the outputs descend by output_period.
  GRADOPS_DEVICE Span<I> taps_onto(I at) const {
    const I taps = smaller(window.divisor, tap_period.divisor);
    // Without dilation the remainder is the tap, so the search ends at once.
    I tap = 0;
    if (dilation.divisor == 1) tap = at + low - quotient(at + low) * stride.divisor;
    for (; tap < taps; ++tap) {
      const I reach = at + low - tap * dilation.divisor, first = quotient(reach);
      if (first * stride.divisor == reach)
        return {first, tap_period.ceil(window.divisor - tap), tap};
    }
    return {0, 0, 0};
  }

  // The same, for the outputs that exist.
  GRADOPS_DEVICE Span<I> read_by(I at) const {
    const Span<I> all = taps_onto(at);
    const I skipped = output_period.ceil(all.first - outputs + 1);
    const I count = smaller(all.count, output_period.ceil(all.first + 1)) - skipped;
    if (count <= 0 || at >= readable) return {0, 0, 0};
    return {all.first - skipped * output_period.divisor, count,
            all.tap + skipped * tap_period.divisor};
  }

 private:
  GRADOPS_DEVICE I quotient(I n) const { return n >= 0 ? stride.floor(n) : -stride.ceil(-n); }
};

template <class I>
struct WindowAxes {
  Divider<I> batch;
  WindowAxis<I> depth, height, width;
  WindowAxes(const Window& window)
      : batch(window.axes[0].input),
        depth(window.axes[1]),
        height(window.axes[2]),
        width(window.axes[3]) {}

  GRADOPS_DEVICE I input_pixel(I n, I d, I h, I w) const {
    return ((n * depth.inputs + d) * height.inputs + h) * width.inputs + w;
  }
  GRADOPS_DEVICE I output_pixel(I n, I d, I h, I w) const {
    return ((n * depth.outputs + d) * height.outputs + h) * width.outputs + w;
  }
  GRADOPS_DEVICE I tap(I d, I h, I w) const {
    return (d * height.window.divisor + h) * width.window.divisor + w;
  }
};

}  // namespace gradops::cuda
