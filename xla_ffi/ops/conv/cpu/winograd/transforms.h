// Winograd's transforms F(results, taps), along one axis or two, with channels in the lanes.
//
// With v = source(x) and u = weights(w), the convolution is results(u * v). The weight gradient
// is the transpose: gradient(sum of v * spread(dy)).
#pragma once

#include "cpu/gemm/epilogue.h"
#include "ops/conv/cpu/winograd/plan.h"
#include "ops/conv/cpu/winograd/points.h"

namespace gradops::GRADOPS_ISA {

// The first three go to the points, and the others come from them.
enum class Transform { kSource, kWeights, kSpread, kResults, kGradient };

template <int kResults, int kTaps>
struct Filter {
  static constexpr int kPoints = kResults + kTaps - 1;
  using At = Points<kPoints>;
  // A result takes the large points up to this many times, and the others once at most.
  static constexpr float kAmplification = power(At::kLargest, kResults - 1);

  // How many values a transform has on its other side.
  template <Transform kKind>
  static constexpr int kCells =
      kKind == Transform::kSource                                   ? kPoints
      : kKind == Transform::kSpread || kKind == Transform::kResults ? kResults
                                                                    : kTaps;

  template <Transform kKind>
  GRADOPS_INLINE static void apply(Floats* in, Floats* out) {
    constexpr int n = kCells<kKind>;
    if constexpr (kKind == Transform::kSource || kPoints == 1) {
      At::source(in, out);
    } else if constexpr (kKind < Transform::kResults) {
      out[0] = in[0], out[kPoints - 1] = in[n - 1];
      At::template evaluate<n>(in, out);
      if (kKind == Transform::kWeights) scale(out);
    } else {
      if (kKind == Transform::kGradient) scale(in);
      GRADOPS_UNROLL
      for (int i = 0; i < n; ++i) out[i] = At::combine(in, i);
      out[0] += in[0], out[n - 1] += in[kPoints - 1];
    }
  }

  GRADOPS_INLINE static void scale(Floats* points) {
    GRADOPS_UNROLL
    for (int i = 0; i < kPoints; ++i) points[i] *= At::kScales[i];
  }
};

// Transforms the row-major values get(i) into put(i, value), with a Filter for each axis.
template <Transform kKind, class Outer, class Inner, class Get, class Put>
GRADOPS_INLINE void transform(Get get, Put put) {
  constexpr bool kToPoints = kKind < Transform::kResults;
  constexpr int kRowCells = Outer::template kCells<kKind>, kRowPoints = Outer::kPoints;
  constexpr int kColumnCells = Inner::template kCells<kKind>, kColumnPoints = Inner::kPoints;
  constexpr int kRowsIn = kToPoints ? kRowCells : kRowPoints;
  constexpr int kRowsOut = kToPoints ? kRowPoints : kRowCells;
  constexpr int kColumnsIn = kToPoints ? kColumnCells : kColumnPoints;
  constexpr int kColumnsOut = kToPoints ? kColumnPoints : kColumnCells;
  Floats between[kColumnsOut][kRowsIn], in[kMostAxisPoints], out[kMostAxisPoints];
  GRADOPS_UNROLL
  for (int i = 0; i < kRowsIn; ++i) {
    GRADOPS_UNROLL
    for (int j = 0; j < kColumnsIn; ++j) in[j] = get(i * kColumnsIn + j);
    Inner::template apply<kKind>(in, out);
    GRADOPS_UNROLL
    for (int j = 0; j < kColumnsOut; ++j) between[j][i] = out[j];
  }
  GRADOPS_UNROLL
  for (int j = 0; j < kColumnsOut; ++j) {
    Outer::template apply<kKind>(between[j], out);
    GRADOPS_UNROLL
    for (int i = 0; i < kRowsOut; ++i) put(i * kColumnsOut + j, out[i]);
  }
}

// Points are stored column by column, which is the order in which to_points makes them. The
// transforms are symmetric, so from_points reads them row by row and writes transposed. Both cover
// `count` channels with whole vectors.
template <Transform kKind, class Outer, class Inner>
void to_points(const float* const* cells, Index count, float* points, Index point_step) {
  for (Index c = 0; c < count; c += kLanes<float>) {
    float* next = points + c;
    transform<kKind, Outer, Inner>(
        [&](int i) __attribute__((always_inline)) { return load(cells[i] + c); },
        [&](int, Floats value) __attribute__((always_inline)) {
          store(next, value);
          next += point_step;
          asm("" : "+r"(next));  // or every offset is worked out ahead, and spilled
        });
  }
}

// One vector of channels, from `c` on. Stores finish(each cell), and calls inspect(point's number,
// value) on the way.
template <Transform kKind, class Outer, class Inner, class Inspect>
GRADOPS_INLINE void from_points(float* const* cells, Index c, const float* points, Index point_step,
                                VectorEpilogue<float> finish, Inspect inspect) {
  constexpr int kRows = Outer::template kCells<kKind>, kColumns = Inner::template kCells<kKind>;
  const float* next = points + c;
  transform<kKind, Inner, Outer>(
      [&](int i) __attribute__((always_inline)) {
        const Floats value = load(next);
        next += point_step;
        asm("" : "+r"(next));
        inspect(i, value);
        return value;
      },
      [&](int i, Floats value) __attribute__((always_inline)) {
        store(cells[i % kRows * kColumns + i / kRows] + c, finish(value));
      });
}

// Raises the lanes of `largest` to the magnitudes of the terms that it adds up.
template <class Outer, class Inner>
void to_gradient(float* const* cells, Index count, const float* points, Index point_step,
                 Ints<float>& largest) {
  constexpr int kPoints = Outer::kPoints;
  for (Index c = 0; c < count; c += kLanes<float>) {
    Ints<float> own{};
    from_points<Transform::kGradient, Outer, Inner>(
        cells, c, points, point_step, TileEpilogue<float>().across(c),
        [&](int i, Floats value) __attribute__((always_inline)) {
          const float scale = Outer::At::kScales[i % kPoints] * Inner::At::kScales[i / kPoints];
          own = larger(own, magnitude_bits(value * scale));
        });
    // Lanes beyond `count` hold leftovers.
    std::int32_t lanes[kLanes<float>];
    write_lanes(lanes, own, kLanes<float>);
    largest = larger(largest, read_lanes<Ints<float>>(lanes, count - c));
  }
}

// Returns whether the results are accurate enough. Their errors are the points' rounding errors,
// which follow the points' sizes: in each channel, the root of the points' summed squares must stay
// under `allowance` times the filter's magnitude, which is zero in lanes beyond `count`.
template <class Outer, class Inner>
bool to_results(float* const* cells, Index count, const float* points, Index point_step,
                TileEpilogue<float> epilogue, const float* magnitudes, float allowance) {
  constexpr float kGain = Inner::kAmplification * Inner::kAmplification;
  constexpr int kPoints = Outer::kPoints;
  Floats failures{};
  for (Index c = 0; c < count; c += kLanes<float>) {
    // As shares of the limit, so that their squares stay in range. Smaller results are flushed.
    const Floats magnitude = load(magnitudes + c);
    const Floats scale = 1 / larger(magnitude * allowance, Floats{} + 0x1p-110f);
    Floats squares[3] = {};  // by the number of axes that amplify them
    from_points<Transform::kResults, Outer, Inner>(
        cells, c, points, point_step, epilogue.across(c),
        [&](int i, Floats value) __attribute__((always_inline)) {
          const Floats share = value * scale;
          squares[Outer::At::is_large(i % kPoints) + Inner::At::is_large(i / kPoints)] +=
              share * share;
        });
    const Floats total = squares[0] + kGain * (squares[1] + kGain * squares[2]);
    failures += total <= 1 ? Floats{} : magnitude;
  }
  return sum_lanes(failures) == 0;
}

struct Transforms {
  void (*source)(const float* const*, Index, float*, Index);
  decltype(source) weights, spread;
  bool (*results)(float* const*, Index, const float*, Index, TileEpilogue<float>, const float*,
                  float);
  void (*gradient)(float* const*, Index, const float*, Index, Ints<float>&);
};

template <int kKind>
constexpr Transforms make_transforms() {
  constexpr WinogradTile kTile = kWinogradTiles[kKind];
  using Inner = Filter<kTile.results, kTile.taps>;
  using Outer = std::conditional_t<kTile.axes == 2, Inner, Filter<1, 1>>;
  return {to_points<Transform::kSource, Outer, Inner>, to_points<Transform::kWeights, Outer, Inner>,
          to_points<Transform::kSpread, Outer, Inner>, to_results<Outer, Inner>,
          to_gradient<Outer, Inner>};
}

template <int... kKind>
const Transforms& transforms_among(int kind, std::integer_sequence<int, kKind...>) {
  static constexpr Transforms kAll[] = {make_transforms<kKind>()...};
  return kAll[kind];
}

inline const Transforms& transforms_of(int kind) {
  return transforms_among(kind, std::make_integer_sequence<int, kWinogradKinds>());
}

}  // namespace gradops::GRADOPS_ISA
