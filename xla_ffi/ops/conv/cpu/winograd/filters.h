// Looks over the weights before Winograd's method runs: how large each filter is, and whether
// somebody designed it, as a mask or a count, and so expects exact results.
#pragma once

#include "cpu/simd/convert.h"
#include "cpu/simd/prefetch.h"
#include "ops/conv/cpu/winograd/plan.h"

namespace gradops::GRADOPS_ISA {

struct WeightTotals {
  Vec<float> magnitude{}, zeros{};
  GRADOPS_INLINE void add(Vec<float> weights) {
    magnitude += (Vec<float>)magnitude_bits(weights);
    zeros = weights == 0 ? zeros + 1 : zeros;
  }
};

// Whether all weights are integers, or small integers times a power of two, or equally large, or of
// one sign: a blur of squares must not turn negative. Learned weights are found out after a few.
template <class E>
bool follows_a_design(const FilterLayout& layout, const E* filter) {
  const float first = load_one(filter);
  float largest = 0, finest_bit = __builtin_inff();
  bool all_equal = true, one_sign = true;
  for (Index line = 0; line < layout.lines; ++line) {
    for (Index i = 0; i < layout.run; ++i) {
      const float weight = load_one(filter + line * layout.line_step + i);
      const float size = __builtin_fabsf(weight);
      if (size == 0) continue;
      const auto bits = __builtin_bit_cast(std::uint32_t, size);
      // The value of its lowest set bit.
      const bool power_of_two = (bits & 0x7fffff) == 0;
      const float bit = power_of_two ? size : size - __builtin_bit_cast(float, bits&(bits - 1));
      if (bit < finest_bit) finest_bit = bit;
      if (size > largest) largest = size;
      all_equal &= size == __builtin_fabsf(first);
      one_sign &= (weight < 0) == (first < 0);
      const bool whole = finest_bit >= 1 || largest <= finest_bit * kLargestDesignedWeight;
      if (!all_equal && !one_sign && !whole) return false;
    }
  }
  return true;
}

// For filters whose runs are shorter than a vector, and lie side by side.
template <class E>
void total_short_runs(const FilterLayout& layout, const E* weights, Index count,
                      FilterSummary* summaries) {
  constexpr Index kVectors = kRegisters / 4, kCount = kLanes<float>, kLinesAhead = 8;
  const Index length = count * layout.run;
  for (Index first = 0; first < length; first += kVectors * kCount) {
    WeightTotals totals[kVectors];
    const auto add_lines = [&](Index left) __attribute__((always_inline)) {
      for (Index line = 0; line < layout.lines; ++line) {
        const E* const from = weights + line * layout.line_step + first;
        GRADOPS_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          if (v * kCount >= left) break;
          prefetch(address_of(from, kLinesAhead * layout.line_step + v * kCount));
          totals[v].add(load(from + v * kCount, left - v * kCount));
        }
      }
    };
    const Index left = min(length - first, kVectors * kCount);
    // A constant lets the compiler drop the checks.
    constexpr Index kWhole = kVectors * kCount;
    left == kWhole ? add_lines(kWhole) : add_lines(left);
    float magnitudes[kVectors * kCount], zeros[kVectors * kCount];
    GRADOPS_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      store(magnitudes + v * kCount, totals[v].magnitude);
      store(zeros + v * kCount, totals[v].zeros);
    }
    for (Index i = 0; i < left; ++i) {
      FilterSummary& summary = summaries[floor_div(first + i, layout.run)];
      summary.magnitude += magnitudes[i];
      summary.zeros += static_cast<Index>(zeros[i]);
    }
  }
}

template <class E>
void total_long_runs(const FilterLayout& layout, const E* filter, FilterSummary& summary) {
  constexpr Index kCount = kLanes<float>;
  WeightTotals totals[2];
  for (Index line = 0; line < layout.lines; ++line) {
    const E* const from = filter + line * layout.line_step;
    for (Index i = 0; i < layout.run; i += 2 * kCount) {
      totals[0].add(load(from + i, layout.run - i));
      if (i + kCount < layout.run) totals[1].add(load(from + i + kCount, layout.run - i - kCount));
    }
  }
  // Lanes beyond a run load as zeros.
  summary.zeros = -layout.lines * (round_up(layout.run, kCount) - layout.run);
  summary.zeros += static_cast<Index>(sum_lanes(totals[0].zeros + totals[1].zeros));
  summary.magnitude = sum_lanes(totals[0].magnitude + totals[1].magnitude);
}

// `count` filters of one group, from the one at `first` on. The summaries start as zeros.
template <class E>
void summarize_filters(const FilterLayout& layout, const void* first, Index count,
                       FilterSummary* summaries) {
  const E* const weights = static_cast<const E*>(first);
  const bool short_runs = layout.run < kLanes<float> && layout.filter_step == layout.run;
  if (short_runs) total_short_runs(layout, weights, count, summaries);
  bool designed = false;
  for (Index i = 0; i < count; ++i) {
    const E* const filter = weights + i * layout.filter_step;
    if (!short_runs) total_long_runs(layout, filter, summaries[i]);
    // One such filter decides for the whole layer.
    summaries[i].designed = designed = designed || follows_a_design(layout, filter);
  }
}

}  // namespace gradops::GRADOPS_ISA
