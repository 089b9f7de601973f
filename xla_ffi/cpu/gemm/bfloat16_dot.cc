// The microkernel for instructions that add two bfloat16 products to each float32 sum. It is built
// once for each of them. Tests build it without any, which checks the packing on every host.
#include "cpu/gemm/pack.h"
#include "cpu/simd/copy.h"

namespace gradops::GRADOPS_ISA {
namespace {

// Each lane of a and b is a pair.
GRADOPS_INLINE Vec<float> add_dots(Vec<float> sums, FloatBits a, FloatBits b) {
#if defined(__AVX512BF16__)
  return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
  return vbfdotq_f32(sums, vreinterpretq_bf16_u32(a), vreinterpretq_bf16_u32(b));
#else
  sums += (Vec<float>)(a & 0xffff0000) * (Vec<float>)(b & 0xffff0000);
  return sums + (Vec<float>)(a << 16) * (Vec<float>)(b << 16);
#endif
}

struct PairedTerms {
  using Packed = BFloat16;
  static constexpr int kPerStep = 2;

  template <int kRows, int kVectors>
  GRADOPS_INLINE static void add(Vec<float> (&sums)[kRows][kVectors], const BFloat16* a,
                                 const Index (&rows)[kRows], const BFloat16* b) {
    FloatBits weights[kVectors];
    GRADOPS_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      weights[v] = reinterpret_cast<const Unaligned<FloatBits>*>(b)[v].lanes;
    }
    GRADOPS_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const auto pair = broadcast<FloatBits>(
          reinterpret_cast<const Unaligned<std::uint32_t>*>(a + rows[r])->lanes);
      GRADOPS_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] = add_dots(sums[r][v], weights[v], pair);
    }
  }
};

void copy_terms(void* to, Index pitch, const void* from, Index row_step, Index term_step,
                Index rows, Index terms) {
  if (term_step != 1) {
    return pack_a<BFloat16, BFloat16>(to, pitch, from, row_step, term_step, rows, terms);
  }
  if (pitch == terms && row_step == terms) terms *= rows, rows = 1;
  for (Index r = 0; r < rows; ++r) {
    copy_bits(static_cast<std::uint16_t*>(to) + r * pitch,
              static_cast<const std::uint16_t*>(from) + r * row_step, terms);
  }
}

// Interleaves each two of these rows of a panel.
void pair_rows(const Panels& panels, void* packed, Index set, Index panel, Range own) {
  constexpr Index kCount = kLanes<float>;
  const Index vectors = ceil_div(panels.columns_of(panel).size(), kCount), width = vectors * kCount;
  std::uint16_t* const first = static_cast<std::uint16_t*>(packed) + panels.offset(set, panel);
  for (Index row = own.begin; row < own.end; row += 2) {
    std::uint16_t* const rows = first + row * width;
    const auto read = [&](Index i) {
      return resize_lanes<FloatBits>(read_lanes<HalfBits>(rows + i, kCount));
    };
    FloatBits pairs[kWidestPanel];
    for (Index v = 0; v < vectors; ++v)
      pairs[v] = read(v * kCount) | read(width + v * kCount) << 16;
    for (Index v = 0; v < vectors; ++v) {
      reinterpret_cast<Unaligned<FloatBits>*>(rows)[v].lanes = pairs[v];
    }
  }
}

void pack_pairs(const PackPlan& plan, const void* input, void* packed, Index task) {
  pack_b<BFloat16, BFloat16>(plan, input, packed, task);
  const auto [panels, set, rows, bands] = plan.part_of(task);
  for (Index panel = panels.begin; panel < panels.end; ++panel) {
    for (Index band = bands.begin; band < bands.end; ++band) {
      const Index first = band * plan.packed_rows();
      pair_rows(plan.panels, packed, set, panel, {first + rows.begin, first + rows.end});
    }
  }
}

}  // namespace

extern constinit const Gemm kBFloat16Dot = {
    .input = Element::kBFloat16,
    .packed = Element::kBFloat16,
    .accumulator = Element::kFloat32,
    .lanes = kLanes<float>,
    .panel_vectors = kPanelVectors,
    .terms_per_step = PairedTerms::kPerStep,
    .tile_rows = {0, tile_rows(1), tile_rows(2), tile_rows(3), tile_rows(4)},
    .pack_a = copy_terms,
    .pack_b = pack_pairs,
    .multiply = multiply_rows<PairedTerms>,
    .multiply_batch = nullptr,
};

}  // namespace gradops::GRADOPS_ISA
