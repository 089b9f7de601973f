// A window that slides over a batch of images, which convolutions and pools have in common. Images
// are channels-last unless a flag says otherwise.
#pragma once

#include "common/arrays.h"
#include "common/padding_mode.h"

namespace gradops {

// Batch, depth, height, width. The batch, and spatial axes that are absent, have a window of one.
inline constexpr int kAxes = 4;
inline constexpr int kWidth = kAxes - 1;

// Tap j of output o reads input o * stride + j * dilation - low.
struct Axis {
  Index input = 1, output = 1, window = 1, stride = 1, dilation = 1, low = 0, high = 0;
  PaddingMode mode = PaddingMode::kConstant;  // only convolutions on the CPU have others
  GRADOPS_INLINE Index extent() const { return (window - 1) * dilation + 1; }
};

struct Window {
  Axis axes[kAxes];

  GRADOPS_INLINE Index product(Index Axis::* field) const {
    return axes[0].*field * (axes[1].*field) * (axes[2].*field) * (axes[3].*field);
  }
  GRADOPS_INLINE Index input_pixels() const { return product(&Axis::input); }
  GRADOPS_INLINE Index output_pixels() const { return product(&Axis::output); }
  GRADOPS_INLINE bool pads_with_copies() const {
    return axes[kWidth].mode != PaddingMode::kConstant;
  }
  GRADOPS_INLINE Index taps() const { return product(&Axis::window); }
};

// One entry per spatial axis. Convolutions read the window off their weights and have no overhang.
struct WindowAttributes {
  Shape window, stride, dilation, padding_low, padding_high, overhang;
};

// The axes of an array that are not spatial: problems, batch and channels.
inline constexpr Index kOtherAxes = 3;

// These throw std::invalid_argument, naming what does not fit. The first returns the number of
// spatial axes.
Index check_batches(Shape x, Shape y, const char* y_name);
Window checked_window(Shape x, Shape y, const WindowAttributes& attributes,
                      const char* y_name = "y", bool channels_first = false);

}  // namespace gradops
