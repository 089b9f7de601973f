// The arithmetic of depthwise layers by rows: one block of rows, from its first unit to its last.
#pragma once

#include "cpu/gemm/epilogue.h"
#include "cpu/simd/prefetch.h"
#include "ops/conv/cpu/depthwise_rows/plan.h"

namespace gradops::GRADOPS_ISA {

// Stops the compiler from keeping a pointer for each row, which would spill.
template <class Pointer>
GRADOPS_INLINE void step_on(Pointer& row, Index pitch) {
  row += pitch;
  asm("" : "+r"(row));
}

// Where an array is prefetched for the present unit, and the bytes to the next row and unit.
struct RowsAhead {
  std::uintptr_t first;
  Index row_step, unit_step;

  template <int kRows>
  GRADOPS_INLINE void fetch(Index offset) const {
    std::uintptr_t row = first + offset;
    GRADOPS_UNROLL
    for (int r = 0; r < kRows; ++r) {
      prefetch(row);
      if (r + 1 < kRows) step_on(row, row_step);
    }
  }
};

// Offsets and steps count elements. The weight gradient adds to `weights` and reads `results`,
// which are dy. The other passes do the opposite.
template <class T>
struct RowBlock {
  List<RowUnit> units;
  List<RowRun> runs;
  // A unit's last vector overlaps the one before. An only one may reach beyond the unit.
  Index last_vector;
  Index tap_sources, tap_weights, vector_weights;  // between taps along the width, and vectors
  Index stride;                                    // in a run's rows, between rows of results
  T *weights, *results;
  Index result_pitch;
  TileEpilogue<T> epilogue;
  RowsAhead source_ahead, result_ahead;
  bool prefetches;
};

// One column of a run of taps, for which each source is loaded once. `own` are the sums, or dy.
// Without a kStride, `stride` has it.
template <bool kGrad, int kTaps, int kStride, class T, int kRows>
GRADOPS_INLINE void add_column(Vec<T> (&own)[kRows], const void* const* rows, Index stride,
                               Index offset, T* weights) {
  constexpr int kStep = max(kStride, 1), kSources = (kRows - 1) * kStep + kTaps;
  Vec<T> taps[kTaps];  // weights, or their gradients
  GRADOPS_UNROLL
  for (int t = 0; t < kTaps; ++t) taps[t] = kGrad ? Vec<T>{} : load(weights + t * kLanes<T>);
  GRADOPS_UNROLL
  for (int s = 0; s < kSources; ++s) {
    Vec<T> value = load(static_cast<const T*>(rows[kStride ? s : 0]) + offset);
    if constexpr (kTaps > 1) keep_in_register(value);
    if (kStride == 0 && s + 1 < kSources) step_on(rows, stride);
    GRADOPS_UNROLL
    for (int t = 0; t < kTaps; ++t) {
      const int r = (s - t) / kStep;
      if (s < t || (s - t) % kStep != 0 || r >= kRows) continue;
      if (kGrad) taps[t] = r == 0 ? value * own[r] : taps[t] + value * own[r];
      if (!kGrad) own[r] += value * taps[t];
    }
  }
  if constexpr (kGrad) {
    GRADOPS_UNROLL
    for (int t = 0; t < kTaps; ++t)
      store(weights + t * kLanes<T>, load(weights + t * kLanes<T>) + taps[t]);
  }
}

// One vector in each row, from `lane` of a unit on.
template <bool kGrad, int kRows, int kTaps, int kStride, class T>
GRADOPS_INLINE void by_columns(const RowBlock<T>& block, const RowUnit& unit, Index lane,
                               T* vector_weights) {
  Vec<T> own[kRows];
  T* result = block.results + unit.result + lane;
  GRADOPS_UNROLL
  for (int r = 0; r < kRows; ++r) {
    own[r] = kGrad ? load(result) : Vec<T>{};
    if (kGrad && r + 1 < kRows) step_on(result, block.result_pitch);
  }
  if (__builtin_expect(unit.taps > 0 && block.runs.size > 0, 1)) {
    const RowRun* run = block.runs.begin();
    do {
      const void* const* rows = run->rows;
      Index offset = unit.source + lane, columns = unit.taps;
      T* weights = vector_weights + run->weights;
      do {
        asm("" : "+r"(rows), "+r"(offset));  // as in step_on
        add_column<kGrad, kTaps, kStride>(own, rows, block.stride, offset, weights);
        offset += block.tap_sources, weights += block.tap_weights;
      } while (--columns > 0);
    } while (__builtin_expect(++run != block.runs.end(), 0));
  }
  if constexpr (!kGrad) {
    const VectorEpilogue<T> finish = block.epilogue.across(lane);
    const Index pitch = block.result_pitch;
    GRADOPS_UNROLL
    for (int r = 0; r < kRows; ++r) {
      store(result, finish(own[r]));
      if (r + 1 < kRows) step_on(result, pitch);
    }
  }
}

// The same for the gradients of a whole 3x3 window, whose nine sums hide one another's latency.
template <int kRows, int kStride, class T>
GRADOPS_INLINE void add_window(const RowBlock<T>& block, const RowUnit& unit, Index lane,
                               T* gradients) {
  constexpr int kSources = (kRows - 1) * kStride + 3;
  const RowRun& run = block.runs[0];
  const T* errors = block.results + unit.result + lane;
  const Index left = unit.source + lane, step = block.tap_sources;
  Index offsets[3] = {left, left + step, left + 2 * step};
  asm("" : "+r"(offsets[0]), "+r"(offsets[1]), "+r"(offsets[2]));
  Vec<T> sums[3][3], dy[kRows];
  GRADOPS_UNROLL
  for (int s = 0; s < kSources; ++s) {
    if (s % kStride == 0 && s / kStride < kRows) {
      dy[s / kStride] = load(errors);
      if (s / kStride + 1 < kRows) step_on(errors, block.result_pitch);
    }
    const T* const row = static_cast<const T*>(run.rows[s]);
    GRADOPS_UNROLL
    for (int column = 0; column < 3; ++column) {
      Vec<T> value = load(row + offsets[column]);
      keep_in_register(value);
      GRADOPS_UNROLL
      for (int t = 0; t < 3; ++t) {
        const int r = (s - t) / kStride;
        if (s < t || (s - t) % kStride != 0 || r >= kRows) continue;
        sums[column][t] = r == 0 ? value * dy[r] : sums[column][t] + value * dy[r];
      }
    }
  }
  gradients += run.weights;
  const Index column_step = block.tap_weights;
  GRADOPS_UNROLL
  for (int i = 0; i < 9; ++i) {
    T* const to = gradients + i / 3 * column_step + i % 3 * kLanes<T>;
    store(to, load(to) + sums[i / 3][i % 3]);
  }
}

template <class T, bool kGrad, int kRows, int kTaps, int kStride>
void along_rows(RowBlock<T>& block) {
  constexpr int kNewRows = kRows * max(kStride, 1);
  constexpr bool kHasWindow = kGrad && kTaps == 3 && kRows >= 4;
  for (const RowUnit& unit : block.units) {
    T* weights = block.weights + unit.weights;
    for (Index lane = 0;; weights += block.vector_weights) {
      asm("" ::: "memory");  // The block's fields are cheaper to read again than to spill.
      if (block.prefetches && lane % (kCacheLine / sizeof(T)) == 0) {
        const Index offset = lane * sizeof(T);
        const RowsAhead& source = block.source_ahead;
        source.fetch<kNewRows>(offset);
        if (kStride > 1) source.fetch<kNewRows>(offset - source.unit_step / 2);
        block.result_ahead.template fetch<kRows>(offset);
      }
      if (kHasWindow && unit.taps == 3 && block.runs.size == 1) {
        if constexpr (kHasWindow) add_window<kRows, kStride>(block, unit, lane, weights);
      } else {
        by_columns<kGrad, kRows, kTaps, kStride>(block, unit, lane, weights);
      }
      if (lane == block.last_vector) break;
      lane = min(lane + kLanes<T>, block.last_vector);
    }
    block.source_ahead.first += block.source_ahead.unit_step;
    block.result_ahead.first += block.result_ahead.unit_step;
  }
}

// How many of `rows` rows the next microkernel takes. Maps are often a multiple of 7 high.
GRADOPS_INLINE Index rows_at_once(Index rows) {
  return rows >= 7 ? rows : rows >= 4 ? 4 : min(rows, 2);
}

// `taps` is from run_taps, and `rows` from rows_at_once.
template <bool kGrad, class T>
void make_rows(RowBlock<T>& block, Index rows, Index taps) {
  const auto make = [&]<int kRows>() {
    if (taps == 1) return along_rows<T, kGrad, kRows, 1, 0>;
    if (taps == 2) return along_rows<T, kGrad, kRows, 2, 1>;
    if (taps == 4) return along_rows<T, kGrad, kRows, 4, 2>;
    const auto at_stride = [&]<int kTaps>() {
      return block.stride == 1 ? along_rows<T, kGrad, kRows, kTaps, 1>
                               : along_rows<T, kGrad, kRows, kTaps, 2>;
    };
    if (taps == 3) return at_stride.template operator()<3>();
    return taps == 5 ? at_stride.template operator()<5>() : at_stride.template operator()<7>();
  };
  if (rows == 8) return make.template operator()<8>()(block);
  if (rows == 7) return make.template operator()<7>()(block);
  if (rows == 4) return make.template operator()<4>()(block);
  (rows == 2 ? make.template operator()<2>() : make.template operator()<1>())(block);
}

}  // namespace gradops::GRADOPS_ISA
