// Padding, and the sum over the border that it adds.
#include "cpu/simd/convert.h"
#include "cpu/simd/copy.h"
#include "cpu/simd/define_kernels.h"
#include "ops/pad/cpu/copies.h"

namespace gradops::GRADOPS_ISA {

// Splits some elements of the padded array into runs: border(first, count), and inside(first,
// first of the input, count).
template <class Border, class Inside>
GRADOPS_INLINE void split_padded(const PadGeometry& geometry, Range elements, Border border,
                                 Inside inside) {
  const int last = geometry.rank - 1;
  const Index low = geometry.low[last], width = geometry.input[last];
  const auto split_row = [&](const Index* at, Range columns, Index row) {
    Index source = 0;
    for (int i = 0; i < last; ++i) {
      const Index position = at[i] - geometry.low[i];
      if (position < 0 || position >= geometry.input[i]) {
        return border(row + columns.begin, columns.size());
      }
      source = source * geometry.input[i] + position;
    }
    const Index begin = clamp(low, columns.begin, columns.end);
    const Index end = clamp(low + width, begin, columns.end);
    border(row + columns.begin, begin - columns.begin);
    if (begin < end) inside(row + begin, source * width + begin - low, end - begin);
    border(row + end, columns.end - end);
  };
  for_each_row_part<kMostAxes>(geometry.output, geometry.rank, elements, split_row);
}

template <class B>
void pad(const PadGeometry& geometry, const void* x, const void* value, void* y, Range elements) {
  B* const to = static_cast<B*>(y);
  const B fill = *static_cast<const B*>(value);
  split_padded(
      geometry, elements, [=](Index first, Index count) { fill_bits(to + first, fill, count); },
      [=](Index first, Index source, Index count) {
        copy_bits(to + first, static_cast<const B*>(x) + source, count);
      });
}

template <class E>
void sum_border(const PadGeometry& geometry, const void* dy, void* sum, Range elements) {
  // A short sum in the lanes, a long one in double: the error stays that of the short one.
  constexpr Index kVectorsPerBlock = 64;
  Vec<E> block{};
  Index in_block = 0;
  double total = 0;
  const auto flush = [&] {
    for (int lane = 0; lane < kLanes<E>; ++lane) total += block[lane];
    block = Vec<E>{};
    in_block = 0;
  };
  const auto add = [&](Index first, Index count) {
    for (Index i = 0; i < count; i += kLanes<E>) {
      block += load(static_cast<const E*>(dy) + first + i, count - i);
      if (++in_block == kVectorsPerBlock) flush();
    }
  };
  split_padded(geometry, elements, add, [](Index, Index, Index) {});
  flush();
  *static_cast<Sum<E>*>(sum) = static_cast<Sum<E>>(total);
}

template <class E>
constexpr PadKernels kPadKernels = {pad<Bits<E>>, sum_border<E>, pad_with_copies<Bits<E>>,
                                    sum_copies<E>};

}  // namespace gradops::GRADOPS_ISA

GRADOPS_DEFINE_KERNELS(PadKernels, kPadKernels)
