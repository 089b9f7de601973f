// The dense kernels.
#include "cpu/simd/define_kernels.h"
#include "ops/conv/cpu/dense/forward.h"
#include "ops/conv/cpu/dense/weight_grad.h"

namespace gradops::GRADOPS_ISA {

template <class E>
void fill(void* result, Epilogue epilogue, Range pixels, Image image) {
  Pixels{static_cast<E*>(result), image}.fill(pixels, image.channels, epilogue);
}

template <class E>
void add_pixels(void* result, Image image, bool channels_first, List<Index> pixels,
                const void* addends) {
  const E* from = static_cast<const E*>(addends);
  for (Index c = 0; channels_first && c < image.channels; ++c) {
    E* const to = static_cast<E*>(result) + c * image.plane;
    for (Index pixel : pixels) store_one(to + pixel, load_one(to + pixel) + load_one(from++));
  }
  for (Index i = 0; !channels_first && i < pixels.size; ++i, from += image.channels) {
    E* const to = static_cast<E*>(result) + pixels[i] * image.channels;
    for (Index c = 0, left = image.channels; left > 0; c += kLanes<E>, left -= kLanes<E>) {
      store(to + c, load(to + c, left) + load(from + c, left), left);
    }
  }
}

template <class E>
void store_pixels(void* result, Image image, bool channels_first, List<Index> pixels,
                  const void* sums, const void* bias) {
  const Sum<E>* from = static_cast<const Sum<E>*>(sums);
  const auto bias_at = [&](Index c, Index count) {
    return bias ? load(static_cast<const E*>(bias) + c, count) : Vec<E>{};
  };
  for (Index c = 0; channels_first && c < image.channels; ++c) {
    E* const to = static_cast<E*>(result) + c * image.plane;
    const Sum<E> addend = bias_at(c, 1)[0];
    for (Index pixel : pixels) store_one(to + pixel, *from++ + addend);
  }
  for (Index i = 0; !channels_first && i < pixels.size; ++i, from += image.channels) {
    E* const to = static_cast<E*>(result) + pixels[i] * image.channels;
    for (Index c = 0, left = image.channels; left > 0; c += kLanes<E>, left -= kLanes<E>) {
      store(to + c, load(from + c, left) + bias_at(c, left), left);
    }
  }
}

template <class E>
constexpr DenseKernels kDenseKernels = {dense<E>, dense_grad<E>, fill<E>, add_pixels<Sum<E>>,
                                        store_pixels<E>};

}  // namespace gradops::GRADOPS_ISA

GRADOPS_DEFINE_KERNELS(DenseKernels, kDenseKernels)
