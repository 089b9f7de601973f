// Decides from its inputs alone whether Winograd's method may have a tile.
//
// The method mixes all inputs of a tile, so its rounding errors follow the largest of them, and one
// NaN spoils every result. A result must depend on its own window only.
#pragma once

#include "ops/conv/cpu/winograd/tiles.h"

namespace gradops::GRADOPS_ISA {

inline constexpr Index kPeakAheadBytes = 2048;

// Lane i of the result is the largest lane of vectors[i].
GRADOPS_INLINE Ints<float> largest_of_each(Ints<float> (&vectors)[kLanes<float>]) {
  GRADOPS_UNROLL
  for (int round = 1; round <= __builtin_ctz(kLanes<float>); ++round) {
    GRADOPS_UNROLL
    for (int i = 0; i < kLanes<float> >> round; ++i) {
      const auto a = (Vec<float>)vectors[2 * i], b = (Vec<float>)vectors[2 * i + 1];
      vectors[i] = larger((Ints<float>)shuffle<float, spaced<2>>(a, b),
                          (Ints<float>)shuffle<float, spaced<2, 1>>(a, b));
    }
  }
  return vectors[0];
}

// A run of source pixels, by the offset of its first, and where their peaks go.
struct PeakRun {
  Index offset, count, step;  // the step is in pixels
  std::int32_t* peaks;        // with a vector of slack

  GRADOPS_INLINE void raise(Index first, Ints<float> more) const {
    const auto before = read_lanes<Ints<float>>(peaks + first, kLanes<float>);
    write_lanes(peaks + first, larger(before, more), kLanes<float>);
  }
};

// Raises each pixel's peak to the largest magnitude among its channels, which lie side by side.
template <class E>
void raise_pixel_peaks(const E* source, Index pixel_step, Index channels, PeakRun run) {
  constexpr Index kCount = kLanes<float>;
  const E* from = source + run.offset;
  for (Index done = 0; done < run.count; done += kCount) {
    Ints<float> pixels[kCount];
    for (Index i = 0; i < kCount; ++i) {
      Ints<float> largest{};
      if (done + i < run.count) {
        for (Index c = 0; c < channels; c += kCount) {
          prefetch(address_of(from, c) + kPeakAheadBytes);
          largest = larger(largest, magnitude_bits(load(from + c, channels - c)));
        }
        from += run.step * pixel_step;
      }
      pixels[i] = largest;
    }
    run.raise(done, largest_of_each(pixels));
  }
}

// The same where each channel is a plane. A few planes are followed at a time, in memory's order.
template <int kStep, class E>
void raise_plane_peaks(const E* source, Index plane, Index channels, List<PeakRun> runs) {
  constexpr Index kCount = kLanes<float>, kPlanes = 8;
  for (Index c = 0; c < channels; c += kPlanes) {
    // The last planes overlap those before them.
    const E* const planes = source + min(c, channels - kPlanes) * plane;
    for (const PeakRun& run : runs) {
      for (Index done = 0; done < run.count; done += kCount) {
        const E* const from = planes + run.offset + done * kStep;
        const Index count = min(kCount, run.count - done);
        Ints<float> largest{};
        const auto raise = [&](Index lanes) __attribute__((always_inline)) {
          GRADOPS_UNROLL
          for (int i = 0; i < kPlanes; ++i) {
            prefetch(address_of(from, (i + kPlanes) * plane));
            largest = larger(largest, magnitude_bits(load_spaced<kStep>(from + i * plane, lanes)));
          }
        };
        count == kCount ? raise(kCount) : raise(count);
        run.raise(done, largest);
      }
    }
  }
}

// The largest magnitude of each source pixel of a strip, in rows of slots, and verdicts from them.
// A short phase reaches less far, so each value of ShortAxes has a set of rows of its own.
class StripPeaks {
 public:
  template <class E>
  StripPeaks(const WinogradPlan& plan, const Strip& strip, Pixels<const E> source,
             std::byte* scratch)
      : outer_(plan.axes[plan.outer]),
        width_(plan.axes[kWidth]),
        peaks_(plan.peaks.in<std::int32_t>(scratch)),
        pitch_(plan.peak_pitch),
        taps_(width_.real_taps()),
        spacing_(width_.tile == 1 ? 1 : strip.residues),
        slots_(((strip.periods - 1) * width_.tile + width_.points()) * strip.residues) {
    const int sets = outer_.has_short_phase() ? 4 : width_.has_short_phase() ? 2 : 1;
    for (Index row = 0; row < (sets - 1) * kSetRows + outer_.points(); ++row) {
      for (Index i = 0; i < slots_ + kCount; i += kCount) write_lanes(at(row, i), Bits{}, kCount);
    }
    const Image image = source.image;
    PeakRun runs[kMostPoints];
    Index count = 0;
    const auto raise_runs = [&] {
      if (image.plane > 1) {
        const auto raise =
            width_.source_step == 1 ? raise_plane_peaks<1, E> : raise_plane_peaks<2, E>;
        raise(source.data, image.plane, plan.group_sources, {runs, count});
      }
      for (Index i = 0; image.plane == 1 && i < count; ++i) {
        raise_pixel_peaks(source.data, image.channels, plan.group_sources, runs[i]);
      }
      count = 0;
    };
    for (Index tap = 0; tap * plan.group_sources < plan.depth; ++tap) {
      const Index first_row = sets > 1 ? plan.short_axes(tap) * kSetRows : 0;
      StripCells::of_source(plan, strip, tap).for_each_run([&](Index slot, PixelRun run) {
        if (count == kMostPoints) raise_runs();
        const Index column = take_coordinate(slot, slots_);
        const Index pixel = take_coordinate(run.first, image.plane);
        runs[count++] = {run.first * image.channels * image.plane + pixel, run.count, run.step,
                         at(first_row + slot, column)};
      });
      raise_runs();
    }
    summarize_columns();
  }

  // For the tile whose first column is `slot`.
  GRADOPS_INLINE TileVerdict judge(Index slot, const StripCells& results, Index tile) const {
    std::int32_t largest = 0;
    for (Index i = 0; i < width_.points(); ++i) {
      largest = max(largest, *at(kLargest, slot + i * spacing_));
    }
    if (largest == 0) return {.method = TileMethod::kBias, .blank_cells = UINT16_MAX};
    if (largest > bits(kLargestWinogradInput)) return {.method = TileMethod::kDirect};
    const std::int32_t enough =
        max(bits(value(largest) / kWinogradSpan), bits(kLeastWinogradInput));
    // Every window holds one of these two columns, which is all that most tiles need.
    const Index taps = taps_, last = width_.tile - 1;
    std::int32_t least = min(*at(kLeast, slot + (taps - 1) * spacing_),
                             *at(kLeast, slot + max(last, taps - 1) * spacing_));
    if (least >= max(enough, bits(value(largest) / kWinogradQuickSpan))) {
      return {.method = TileMethod::kWinograd, .least_peak = value(least)};
    }
    std::uint16_t blank_cells = 0;
    least = largest;
    results.for_each_result(tile, [&](Index row, Index column, Index) {
      if (least < enough) return;
      std::int32_t peak = 0;
      for (Index i = 0; i < taps; ++i) peak = max(peak, *at(row, slot + (column + i) * spacing_));
      for (Index i = 0; width_.has_short_phase() && i < taps - 1; ++i) {
        peak = max(peak, *at(kSetRows + row, slot + (column + i) * spacing_));
      }
      blank_cells |= (peak == 0) << (row * width_.tile + column);
      least = min(least, peak == 0 ? least : peak);
    });
    if (least < enough) return {.method = TileMethod::kDirect};
    return {
        .method = TileMethod::kWinograd, .blank_cells = blank_cells, .least_peak = value(least)};
  }

 private:
  using Bits = Ints<float>;
  static constexpr Index kCount = kLanes<float>, kSetRows = kMostAxisPoints;
  // Two more rows: of each column, the largest and the least that a window sees of it.
  static constexpr Index kLargest = kPeakRows - 2, kLeast = kPeakRows - 1;

  GRADOPS_INLINE static std::int32_t bits(float v) { return __builtin_bit_cast(std::int32_t, v); }
  GRADOPS_INLINE static float value(std::int32_t v) { return __builtin_bit_cast(float, v); }
  GRADOPS_INLINE std::int32_t* at(Index row, Index slot) const {
    return peaks_ + row * pitch_ + slot;
  }

  // Row r of the first two sets then holds the largest of the rows that result row r reads.
  void summarize_columns() {
    const Index taps = outer_.real_taps(), short_taps = outer_.has_short_phase() ? taps - 1 : 0;
    const Index sets = 1 + width_.has_short_phase();
    for (Index i = 0; i < slots_; i += kCount) {
      Bits largest{}, least = Bits{} + INT32_MAX;
      for (Index set = 0; set < sets; ++set) {
        for (Index row = set * kSetRows; row < set * kSetRows + outer_.tile; ++row) {
          Bits peak{};
          for (Index tap = 0; tap < taps; ++tap) {
            peak = larger(peak, read_lanes<Bits>(at(row + tap, i), kCount));
          }
          for (Index tap = 0; tap < short_taps; ++tap) {
            peak = larger(peak, read_lanes<Bits>(at(2 * kSetRows + row + tap, i), kCount));
          }
          write_lanes(at(row, i), peak, kCount);
          largest = larger(largest, peak);
          if (set == 0) least = peak < least ? peak : least;
        }
      }
      write_lanes(at(kLargest, i), largest, kCount);
      write_lanes(at(kLeast, i), least, kCount);
    }
  }

  const WinogradAxis &outer_, &width_;
  std::int32_t* const peaks_;
  const Index pitch_, taps_, spacing_, slots_;
};

// Gives each tile of a block its verdict. Returns how many Winograd's method gets.
template <class E>
Index screen_tiles(const WinogradPlan& plan, Pixels<const E> source, Range tiles,
                   TileVerdict* verdict, std::byte* scratch) {
  std::int32_t rows = 0;
  for_each_strip(plan, tiles, [&](const Strip& strip) {
    const StripPeaks peaks(plan, strip, source, scratch);
    const StripCells results = StripCells::of_results(plan, strip);
    for (Index period = 0; period < strip.periods; ++period) {
      for (Index residue = 0; residue < strip.residues; ++residue, ++verdict) {
        const Index tile = strip.tile + period * strip.residues + residue;
        *verdict =
            peaks.judge(period * plan.axes[kWidth].tile * strip.residues + residue, results, tile);
        if (verdict->method == TileMethod::kWinograd) verdict->row = rows++;
      }
    }
  });
  return rows;
}

}  // namespace gradops::GRADOPS_ISA
