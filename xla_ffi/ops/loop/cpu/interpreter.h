// Runs a body that has no generated code, one instruction at a time over a tile of a row.
//
// This is compiled without contraction into fused multiply-adds. So a value has the same bits in
// every loop that computes it, and a backward pass finds exactly the kinks and ties of the forward.
#pragma once

#include "cpu/simd/prefetch.h"
#include "ops/loop/cpu/arrays.h"
#include "ops/loop/cpu/functions.h"
#include "ops/loop/cpu/plan.h"

namespace gradops::GRADOPS_ISA {

struct OnVectors {
  using Value = Floats;

  GRADOPS_INLINE static Floats constant(std::uint32_t bits) { return (Floats)(FloatBits{} + bits); }

  template <Step kStep>
  GRADOPS_INLINE static Floats shift(Floats x, int bits) {
    if constexpr (kStep == Step::kShiftLeft) return (Floats)((FloatBits)x << bits);
    if constexpr (kStep == Step::kShiftRight) return (Floats)((FloatBits)x >> bits);
    if constexpr (kStep == Step::kShiftRightSigned) return (Floats)((Ints<float>)x >> bits);
  }

  template <Step kStep>
  GRADOPS_INLINE static Floats step(Floats x, Floats y = Floats{}, Floats z = Floats{}) {
    using enum Step;
    [[maybe_unused]] const auto a = (FloatBits)x, b = (FloatBits)y;
    if constexpr (kStep == kAdd) return x + y;
    if constexpr (kStep == kSubtract) return x - y;
    if constexpr (kStep == kMultiply) return x * y;
    if constexpr (kStep == kDivide) return x / y;
    if constexpr (kStep == kEqual) return (Floats)(x == y);
    if constexpr (kStep == kLess) return (Floats)(x < y);
    if constexpr (kStep == kLessOrEqual) return (Floats)(x <= y);
    if constexpr (kStep == kSelect) return (Ints<float>)x < 0 ? y : z;
    if constexpr (kStep == kAnd) return (Floats)(a & b);
    if constexpr (kStep == kOr) return (Floats)(a | b);
    if constexpr (kStep == kXor) return (Floats)(a ^ b);
    if constexpr (kStep == kAddIntegers) return (Floats)(a + b);
    if constexpr (kStep == kSubtractIntegers) return (Floats)(a - b);
    if constexpr (kStep == kFromInteger) return __builtin_convertvector((Ints<float>)x, Floats);
    if constexpr (kStep == kRoundToFloat16) return widen(narrow(x, Float16{}), Float16{});
    // On x86 a maximum flushes a subnormal, which a select would keep. So the instruction is named.
#if defined(__AVX512F__)
    if constexpr (kStep == kAtLeast) return _mm512_maskz_max_ps(0xffff, y, x);
    if constexpr (kStep == kAtMost) return _mm512_maskz_min_ps(0xffff, y, x);
    if constexpr (kStep == kMultiplyAdd) return _mm512_fmadd_ps(x, y, z);
    if constexpr (kStep == kSquareRoot) return _mm512_maskz_sqrt_ps(0xffff, x);
#elif defined(__AVX2__)
    if constexpr (kStep == kAtLeast) return _mm256_max_ps(y, x);
    if constexpr (kStep == kAtMost) return _mm256_min_ps(y, x);
    if constexpr (kStep == kMultiplyAdd) return _mm256_fmadd_ps(x, y, z);
    if constexpr (kStep == kSquareRoot) return _mm256_sqrt_ps(x);
#elif defined(__SSE__) && !defined(GRADOPS_VECTOR_BYTES)
    if constexpr (kStep == kAtLeast) return __builtin_ia32_maxps(y, x);
    if constexpr (kStep == kAtMost) return __builtin_ia32_minps(y, x);
    if constexpr (kStep == kMultiplyAdd) return x * y + z;
    if constexpr (kStep == kSquareRoot) return __builtin_ia32_sqrtps(x);
#else
    if constexpr (kStep == kAtLeast) return y > x ? y : x;
    if constexpr (kStep == kAtMost) return y < x ? y : x;
    for (int i = 0; i < kLanes<float>; ++i) {
      x[i] = kStep == kSquareRoot ? __builtin_sqrtf(x[i]) : __builtin_fmaf(x[i], y[i], z[i]);
    }
    return x;
#endif
  }
};

class Interpreter {
 public:
  // `tiles` has room for a tile of each instruction.
  Interpreter(const Body& body, const Block& block, float* tiles)
      : body_(body), block_(block), tiles_(tiles), widest_(min(block.length, kInterpretedTile)) {}

  void run() {
    for (row_ = 0; row_ < block_.rows; ++row_) {
      float row_sums[kMostLoopResults][kStrip];
      for (Index i = 0; i < body_.results.size; ++i) {
        fill_with(row_sums[i], kStrip, identity(body_.results[i].is_maximum));
      }
      for (first_ = 0; first_ < block_.length; first_ += kInterpretedTile) {
        count_ = min(kInterpretedTile, block_.length - first_);
        for (Index i = 0; i < body_.instructions.size; ++i) compute(i);
        for (Index i = 0; i < body_.results.size; ++i) finish(body_.results[i], row_sums[i]);
      }
    }
  }

 private:
  void compute(Index place) {
    const auto& [operation, arguments] = body_.instructions[place];
    float* const to = tiles_ + place * kInterpretedTile;
    values_[place] = to;
    if (operation == Operation::kOperand) return read(body_.operands[arguments[0]], place, to);
    if (operation == Operation::kConstant) {
      return read({Access::kScalar, {}, static_cast<std::int32_t>(arguments[0]), 0, 0}, place, to);
    }
    if (operation == Operation::kPlace) {
      const Index first = block_.first_point + row_ * block_.row_points + first_;
      for (Index i = 0; i < count_; i += kLanes<float>) {
        store(to + i, (Floats)((FloatBits)lane_numbers<float>() + std::uint32_t(first + i)));
      }
      return;
    }
    const float *const x = values_[arguments[0]], *const y = values_[arguments[1]],
                       *const z = values_[arguments[2]];
    const Index count = count_;
    with_operation(operation, [&]<Operation kOperation>() {
      using F = Number<OnVectors>;
#pragma GCC unroll 4
      for (Index i = 0; i < count; i += kLanes<float>) {
        const F a = F::of(load(x + i)), b = F::of(load(y + i)), c = F::of(load(z + i));
        store(to + i, Functions<OnVectors>::apply<kOperation>(a, b, c).value);
      }
    });
  }

  void read(const BodyArray& array, Index place, float* to) {
    if (array.access == Access::kElements) {
      with_elements(block_.elements[array.place], array.type, offset(array), [](const auto* tile) {
        for (Index i = 0; i < kInterpretedTile * Index{sizeof *tile}; i += kCacheLine) {
          prefetch(address_of(tile, 2 * kInterpretedTile) + i);
        }
      });
      read_array(to, block_.elements[array.place], array.type, offset(array), count_);
    } else if (array.access == Access::kColumns) {
      values_[place] = block_.columns + array.place + first_;
    } else if (array.access == Access::kRows && first_ == 0) {
      fill_bits(to, block_.row_values + array.place + row_, widest_);
    } else if (first_ == 0 && row_ == 0) {
      fill_bits(to, block_.scalars + array.place, widest_);
    }
  }

  void finish(const BodyArray& array, float (&lanes)[kStrip]) {
    const float* const values = values_[array.value];
    if (array.access == Access::kElements) {
      return write_array(block_.elements[array.place], array.type, offset(array), values, count_);
    }
    const bool is_maximum = array.is_maximum;
    if (array.access == Access::kColumns) {
      return reduce(block_.columns + array.place + first_, values, count_, is_maximum);
    }
    const Index ragged = count_ % kStrip, whole = count_ - ragged;
    for (Index i = 0; i < whole; i += kStrip) reduce(lanes, values + i, kStrip, is_maximum);
    reduce(lanes + kStrip - ragged, values + whole, ragged, is_maximum);
    if (first_ + count_ < block_.length) return;
    for (Index half = kStrip / 2; half > 0; half /= 2)
      reduce(lanes, lanes + half, half, is_maximum);
    block_.row_values[array.place + row_] = lanes[0];
  }

  GRADOPS_INLINE static void reduce(float* totals, const float* terms, Index count,
                                    bool is_maximum) {
    using F = Number<OnVectors>;
    Index i = 0;
    for (; i + kLanes<float> <= count; i += kLanes<float>) {
      const F a = F::of(load(totals + i)), b = F::of(load(terms + i));
      store(totals + i,
            (is_maximum ? Functions<OnVectors>::apply<Operation::kMaximum>(a, b, b) : a + b).value);
    }
    for (; i < count; ++i) totals[i] = reduced(totals[i], terms[i], is_maximum);
  }

  Index offset(const BodyArray& array) const { return row_ * block_.pitches[array.place] + first_; }

  const Body& body_;
  const Block& block_;
  float* const tiles_;
  const Index widest_;
  const float* values_[kMostLoopInstructions];  // of each instruction, in the present tile
  Index row_ = 0, first_ = 0, count_ = 0;
};

}  // namespace gradops::GRADOPS_ISA
