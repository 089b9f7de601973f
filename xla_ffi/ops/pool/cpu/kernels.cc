// The kernels of pools and patches.
#include "cpu/simd/define_kernels.h"
#include "ops/pool/cpu/image_average.h"
#include "ops/pool/cpu/patches.h"
#include "ops/pool/cpu/runs.h"

namespace gradops::GRADOPS_ISA {

template <class E>
constexpr PoolKernels kPoolKernels = {
    .max_pool = max_pool<E>,
    .gather_winners = reduce_with_winners<E, GatherReducer>,
    .scatter_winners = reduce_with_winners<E, ScatterReducer>,
    .average = reduce_windows<E, SumReducer<E, E, SumOf::kAllDivided>>,
    .large_average = reduce_windows<E, LargeAverageReducer<E>>,
    .sum_windows = reduce_windows<E, SumReducer<E, E, SumOf::kAll>>,
    .im2col = im2col<Bits<E>>,
    .divide = reduce_windows<E, SumReducer<E, Sum<E>, SumOf::kAllDivided>>,
    .add_shares = reduce_windows<Sum<E>, SumReducer<Sum<E>, E, SumOf::kAll>>,
    .average_runs = average_runs<E>,
    .spread_runs = spread_runs<E>,
    .average_images = average_images<E>,
    .spread_over_images = spread_over_images<E>,
    .sum_image = sum_image<E>,
    .divide_sums = divide_sums<E>,
    .transpose = transpose_elements<E>,
    .transpose_bytes = transpose_elements<std::uint8_t>,
    .transpose_ints = transpose_elements<std::int32_t>,
    .im2col_channels_first = im2col_channels_first<Bits<E>>,
    .col2im_channels_first = col2im_channels_first<E>,
};

}  // namespace gradops::GRADOPS_ISA

GRADOPS_DEFINE_KERNELS(PoolKernels, kPoolKernels)
