// Unpooling and its transpose. An index out of range is ignored.
#include "cpu/simd/convert.h"
#include "cpu/simd/copy.h"
#include "cpu/simd/define_kernels.h"
#include "ops/unpool/cpu/plan.h"

namespace gradops::GRADOPS_ISA {

// Half types need scratch for the sums of one image of the block.
template <class E>
void unpool(const UnpoolBlock& block, std::byte* scratch) {
  const Index pooled_pixels = block.pooled_pixels, spread_pixels = block.spread_pixels;
  const Index channels = block.channels, pixel_step = block.pixel_step;
  const Index pitch = kIsHalf<E> ? channels : pixel_step;
  for (Index image = 0; image < block.images; ++image) {
    const E* const source =
        static_cast<const E*>(block.source) + image * pooled_pixels * pixel_step;
    const std::int32_t* const indices = block.indices + image * pooled_pixels * pixel_step;
    E* const result = static_cast<E*>(block.result) + image * spread_pixels * pixel_step;
    Sum<E>* const sums =
        kIsHalf<E> ? reinterpret_cast<Sum<E>*>(scratch) : reinterpret_cast<Sum<E>*>(result);
    zero_pixels(sums, pitch, spread_pixels, channels);
    // Adds `count` neighbouring elements, which are channels or, if there is only one, pixels.
    const auto add = [&](Index offset, Index count, Index step) __attribute__((always_inline)) {
      for (Index first = 0, channel = 0; first < count; first += kLanes<E>) {
        const Index lanes = min(kLanes<E>, count - first);
        alignas(kVectorBytes) Sum<E> values[kLanes<E>];
        store(values, load(source + offset + first, lanes));
        for (Index i = 0; i < lanes; ++i, channel += step) {
          const Index index = indices[offset + first + i];
          if (0 <= index && index < spread_pixels) sums[index * pitch + channel] += values[i];
        }
      }
    };
    if (pixel_step == 1) {
      add(0, pooled_pixels, 0);
    } else {
      for (Index pixel = 0; pixel < pooled_pixels; ++pixel) add(pixel * pixel_step, channels, 1);
    }
    if constexpr (kIsHalf<E>)
      convert_pixels(result, pixel_step, sums, pitch, spread_pixels, channels);
  }
}

template <class B>
void unpool_grad(const UnpoolBlock& block) {
  const auto [source, indices, result, pooled_pixels, spread_pixels, channels, pixel_step, images] =
      block;
  for (Index image = 0; image < images; ++image) {
    const B* const spread = static_cast<const B*>(source) + image * spread_pixels * pixel_step;
    for (Index pixel = image * pooled_pixels; pixel < (image + 1) * pooled_pixels; ++pixel) {
      for (Index c = 0; c < channels; ++c) {
        const Index offset = pixel * pixel_step + c, index = indices[offset];
        const bool inside = 0 <= index && index < spread_pixels;
        static_cast<B*>(result)[offset] = inside ? spread[index * pixel_step + c] : 0;
      }
    }
  }
}

template <class E>
constexpr UnpoolKernels kUnpoolKernels = {unpool<E>, unpool_grad<Bits<E>>};

}  // namespace gradops::GRADOPS_ISA

GRADOPS_DEFINE_KERNELS(UnpoolKernels, kUnpoolKernels)
