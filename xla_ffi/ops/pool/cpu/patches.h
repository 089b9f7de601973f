// im2col in both layouts, and col2im channels-first. Channels-last col2im is a sum in walk.h.
#pragma once

#include "cpu/simd/convert.h"
#include "cpu/simd/copy.h"
#include "ops/pool/cpu/walk.h"

namespace gradops::GRADOPS_ISA {

// Patches of runs this short are gathered an element at a time, if they have at most so many.
inline constexpr Index kMostGatheredRun = 4, kMostGathered = 64;

// The spans' codes are places in the window.
template <class B>
void im2col(const PoolTile& tile) {
  const PoolAxis w_axis = tile.axes[3];
  const Index channels = tile.channels, patch_size = w_axis.result_stride;
  const Index w_step = w_axis.source_step();
  for_each_span_row(tile, [&](const SpanRow& row) {
    B* patch = static_cast<B*>(tile.result) + row.result;
    Index offsets[kMostGathered], listed = 0;
    for (const Span& width : w_axis.spans) {
      const B* const corner =
          static_cast<const B*>(tile.source) + row.source + width.first * channels;
      if (row.depth * row.height * width.count * channels < patch_size) {
        fill_bits<B>(patch, 0, patch_size);
      } else if (channels == 1 && width.count <= kMostGatheredRun && patch_size <= kMostGathered) {
        for (Index d = 0; listed < patch_size; ++d) {
          for (Index h = 0; h < row.height; ++h) {
            for (Index w = 0; w < width.count; ++w) {
              offsets[listed++] = d * row.depth_step + h * row.height_step + w * w_step;
            }
          }
        }
        for (Index i = 0; i < patch_size; ++i) *patch++ = corner[offsets[i]];
        continue;
      }
      for (Index d = 0; d < row.depth; ++d) {
        for (Index h = 0; h < row.height; ++h) {
          const B* from = corner + d * row.depth_step + h * row.height_step;
          B* to =
              patch + (row.code + d * row.depth_code + h * row.height_code + width.code) * channels;
          if (w_step == channels) {
            copy_bits(to, from, width.count * channels);
            continue;
          }
          for (Index w = 0; w < width.count; ++w) {
            copy_bits(to + w * channels, from + w * w_step, channels);
          }
        }
      }
      patch += patch_size;
    }
  });
}

// Of `outputs`, those whose given tap lies among `inputs`.
GRADOPS_INLINE Range outputs_reading(const Axis& axis, Index tap, Range inputs, Range outputs) {
  const Index reach = tap * axis.dilation - axis.low;
  Range all{inputs.begin - reach, inputs.end - reach};
  if (axis.stride > 1) all = {ceil_div(all.begin, axis.stride), ceil_div(all.end, axis.stride)};
  const Index begin = clamp(all.begin, outputs.begin, outputs.end);
  return {begin, clamp(all.end, begin, outputs.end)};
}

// Makes some elements of (planes, *window, *outputs) from (planes, *inputs).
template <class B>
void im2col_channels_first(const Window& window, const void* x, void* cols, Range elements) {
  const Axis depth = window.axes[1], height = window.axes[2], width = window.axes[3];
  const Index sizes[] = {window.axes[0].input, depth.window,  height.window, width.window,
                         depth.output,         height.output, width.output};
  for_each_row_part<7>(sizes, 7, elements, [&](const Index* at, Range columns, Index row) {
    const Index d = at[4] * depth.stride + at[1] * depth.dilation - depth.low;
    const Index h = at[5] * height.stride + at[2] * height.dilation - height.low;
    B* const to = static_cast<B*>(cols) + row;
    const Range real = outputs_reading(width, at[3], {0, width.input}, columns);
    if (d < 0 || d >= depth.input || h < 0 || h >= height.input || real.size() == 0) {
      return fill_bits<B>(to + columns.begin, 0, columns.size());
    }
    const B* const from = static_cast<const B*>(x) +
                          ((at[0] * depth.input + d) * height.input + h) * width.input +
                          (real.begin * width.stride + at[3] * width.dilation - width.low);
    fill_bits<B>(to + columns.begin, 0, real.begin - columns.begin);
    if (width.stride == 1) {
      copy_bits(to + real.begin, from, real.size());
    } else {
      for (Index i = 0; i < real.size(); ++i) to[real.begin + i] = from[i * width.stride];
    }
    fill_bits<B>(to + real.end, 0, columns.end - real.end);
  });
}

// Adds the taps of one row of windows to `sums`, which stand for the given inputs.
template <class E>
void add_window_row(const Axis& width, const E* cols, Index tap_step, Range inputs, Sum<E>* sums) {
  for (Index tap = 0; tap < width.window; ++tap, cols += tap_step) {
    const Range outputs = outputs_reading(width, tap, inputs, {0, width.output});
    const Index first = tap * width.dilation - width.low - inputs.begin;
    for (Index o = outputs.begin; o < outputs.end; o += kLanes<E>) {
      const Index count = min(kLanes<E>, outputs.end - o);
      const Vec<E> values = load(cols + o, count);
      Sum<E>* const to = sums + first + o * width.stride;
      if (width.stride == 1) {
        store(to, load(to) + values);
      } else {
        for (Index lane = 0; lane < count; ++lane) to[lane * width.stride] += values[lane];
      }
    }
  }
}

// Makes some elements of (planes, *inputs) from (planes, *window, *outputs).
template <class E>
void col2im_channels_first(const Window& window, const void* cols, void* x, Range elements) {
  constexpr Index kChunk = 2048;
  const Axis depth = window.axes[1], height = window.axes[2], width = window.axes[3];
  const Index sizes[] = {window.axes[0].input, depth.input, height.input, width.input};
  const Index tap_step = depth.output * height.output * width.output;
  for_each_row_part<4>(sizes, 4, elements, [&](const Index* at, Range columns, Index row) {
    for (Index first = columns.begin; first < columns.end; first += kChunk) {
      const Range inputs{first, min(first + kChunk, columns.end)};
      alignas(kVectorBytes) Sum<E> sums[kChunk + kLanes<E>];
      zero(sums, inputs.size() + kLanes<E>);
      for (Index kd = 0; kd < depth.window; ++kd) {
        const Range d = outputs_reading(depth, kd, {at[1], at[1] + 1}, {0, depth.output});
        for (Index kh = 0; d.size() > 0 && kh < height.window; ++kh) {
          const Range h = outputs_reading(height, kh, {at[2], at[2] + 1}, {0, height.output});
          if (h.size() == 0) continue;
          const Index tap = ((at[0] * depth.window + kd) * height.window + kh) * width.window;
          const Index offset = tap * tap_step + (d.begin * height.output + h.begin) * width.output;
          add_window_row(width, static_cast<const E*>(cols) + offset, tap_step, inputs, sums);
        }
      }
      convert(static_cast<E*>(x) + row + first, sums, inputs.size());
    }
  });
}

}  // namespace gradops::GRADOPS_ISA
