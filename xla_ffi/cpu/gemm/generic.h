// The record of the generic microkernel, which widens half types as it packs them.
#pragma once

#include "cpu/gemm/batched.h"
#include "cpu/gemm/pack.h"

namespace gradops::GRADOPS_ISA {

template <class E, class P = Sum<E>>
inline constexpr Gemm kGenericGemm = {
    .input = kElementOf<E>,
    .packed = kElementOf<P>,
    .accumulator = kElementOf<Sum<E>>,
    .lanes = kLanes<E>,
    .panel_vectors = kPanelVectors,
    .terms_per_step = 1,
    .tile_rows = {0, tile_rows(1), tile_rows(2), tile_rows(3), tile_rows(4)},
    .pack_a = pack_a<E, P>,
    .pack_b = pack_b<E, P>,
    .multiply = multiply_rows<SingleTerms<P>>,
    .multiply_batch = std::is_same_v<P, float> ? multiply_batch : nullptr,
};

}  // namespace gradops::GRADOPS_ISA
