// Unpooling and its transpose. An index out of range is ignored.
#pragma once

#include "cpu/kernels/convert.h"
#include "cpu/kernels/copy.h"
#include "cpu/pool_plans.h"

namespace gradops::GRADOPS_ISA {

// Half types need scratch for the sums of the block.
template <class E>
void unpool(const UnpoolBlock& block, std::byte* scratch) {
  const auto [source, indices, result, pooled_pixels, spread_pixels, channels, pixel_step] = block;
  Sum<E>* const sums = static_cast<Sum<E>*>(kIsHalf<E> ? scratch : result);
  const Index pitch = kIsHalf<E> ? channels : pixel_step;
  zero_pixels(sums, pitch, spread_pixels, channels);
  for (Index pixel = 0; pixel < pooled_pixels; ++pixel) {
    for (Index first = 0; first < channels; first += kLanes<E>) {
      const Index offset = pixel * pixel_step + first, count = min(kLanes<E>, channels - first);
      alignas(kVectorBytes) Sum<E> values[kLanes<E>];
      store(values, load(static_cast<const E*>(source) + offset, count));
      for (Index c = 0; c < count; ++c) {
        const Index index = indices[offset + c];
        if (0 <= index && index < spread_pixels) sums[index * pitch + first + c] += values[c];
      }
    }
  }
  if constexpr (kIsHalf<E>) {
    convert_pixels(static_cast<E*>(result), pixel_step, sums, pitch, spread_pixels, channels);
  }
}

template <class B>
void unpool_grad(const UnpoolBlock& block) {
  const auto [source, indices, result, pooled_pixels, spread_pixels, channels, pixel_step] = block;
  for (Index pixel = 0; pixel < pooled_pixels; ++pixel) {
    for (Index c = 0; c < channels; ++c) {
      const Index offset = pixel * pixel_step + c, index = indices[offset];
      const bool inside = 0 <= index && index < spread_pixels;
      static_cast<B*>(result)[offset] =
          inside ? static_cast<const B*>(source)[index * pixel_step + c] : 0;
    }
  }
}

}  // namespace gradops::GRADOPS_ISA
