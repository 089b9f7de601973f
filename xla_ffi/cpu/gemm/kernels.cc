// Each build's generic microkernel, which widens half types as it packs them.
#include "cpu/gemm/batched.h"
#include "cpu/gemm/pack.h"
#include "cpu/simd/define_kernels.h"

namespace gradops::GRADOPS_ISA {

template <class E>
inline constexpr Gemm kGenericGemm = {
    .input = kElementOf<E>,
    .packed = kElementOf<Sum<E>>,
    .accumulator = kElementOf<Sum<E>>,
    .lanes = kLanes<E>,
    .panel_vectors = kPanelVectors,
    .terms_per_step = 1,
    .tile_rows = {0, tile_rows(1), tile_rows(2), tile_rows(3), tile_rows(4)},
    .pack_a = pack_a<E, Sum<E>>,
    .pack_b = pack_b<E, Sum<E>>,
    .multiply = multiply_rows<SingleTerms<Sum<E>>>,
    .multiply_batch = std::is_same_v<Sum<E>, float> ? multiply_batch : nullptr,
};

}  // namespace gradops::GRADOPS_ISA

GRADOPS_DEFINE_KERNELS(Gemm, kGenericGemm)
