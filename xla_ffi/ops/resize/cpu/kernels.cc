// Resizes a row at a time: blends its input rows into scratch, and then gathers along the width.
#include "cpu/simd/convert.h"
#include "cpu/simd/define_kernels.h"
#include "ops/resize/cpu/plan.h"

namespace gradops::GRADOPS_ISA {

template <class E>
GRADOPS_INLINE const Sum<E>* weights_of(const ResizeTaps& taps, Index output) {
  return static_cast<const Sum<E>*>(taps.weights) + taps.firsts[output];
}

template <class E>
GRADOPS_INLINE void blend_rows(const ResizeTile& tile, Index row, Sum<E>* sums) {
  const ResizeAxis* const axes = tile.call.axes;
  const ResizeTaps &depth = tile.taps[0], &height = tile.taps[1];
  const Index channels = tile.call.channels, count = tile.inputs.size() * channels;
  const Index h = take_coordinate(row, axes[1].starts.size),
              d = take_coordinate(row, axes[0].starts.size), image = row;
  if (depth.counts[d] == 0 || height.counts[h] == 0) zero(sums, count);
  for (Index i = 0; i < depth.counts[d]; ++i) {
    for (Index j = 0; j < height.counts[h]; ++j) {
      const Index source =
          (image * axes[0].inputs + depth.starts[d] + i) * axes[1].inputs + height.starts[h] + j;
      const E* const from = tile.call.x.template of<E>(tile.problem) +
                            (source * axes[2].inputs + tile.inputs.begin) * channels;
      const Sum<E> weight = weights_of<E>(depth, d)[i] * weights_of<E>(height, h)[j];
      for (Index n = 0; n < count; n += kLanes<E>) {
        const Vec<E> term = weight * load(from + n, count - n);
        store(sums + n, i + j == 0 ? term : load(sums + n) + term);
      }
    }
  }
}

// `read` takes a pointer to a sum, and gives a vector or a scalar.
template <class T>
GRADOPS_INLINE auto gather(const T* from, Index step, const T* weights, Index count, auto read) {
  if (count == 0) return decltype(read(from)){};
  auto total = weights[0] * read(from);
  for (Index tap = 1; tap < count; ++tap) total += weights[tap] * read(from + tap * step);
  return total;
}

template <class E>
void resize(const ResizeTile& tile, std::byte* scratch) {
  using T = Sum<E>;
  T* const sums = reinterpret_cast<T*>(scratch);
  const ResizeTaps width = tile.taps[2];
  const Index channels = tile.call.channels, outputs = tile.call.axes[2].starts.size;
  const Range own = tile.outputs;
  for (Index row = tile.rows.begin; row < tile.rows.end; ++row) {
    blend_rows<E>(tile, row, sums);
    E* to = tile.call.y.template of<E>(tile.problem) + (row * outputs + own.begin) * channels;
    for (Index w = own.begin; w < own.end; ++w, to += channels) {
      const T* const from = sums + (width.starts[w] - tile.inputs.begin) * channels;
      const T* const weights = weights_of<E>(width, w);
      const Index count = width.counts[w];
      if (channels == 1) {
        store_one(to, gather(from, 1, weights, count, [](const T* sum) { return *sum; }));
        continue;
      }
      for (Index c = 0; c < channels; c += kLanes<E>) {
        const auto read = [](const T* sum) __attribute__((always_inline)) { return load(sum); };
        store(to + c, gather(from + c, channels, weights, count, read), channels - c);
      }
    }
  }
}

template <class E>
constexpr ResizeKernels kResizeKernels = {resize<E>};

}  // namespace gradops::GRADOPS_ISA

GRADOPS_DEFINE_KERNELS(ResizeKernels, kResizeKernels)
