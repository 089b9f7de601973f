// Moves runs of pixels between scratch, which is channels-last, and arrays of either layout.
#pragma once

#include "cpu/gemm/epilogue.h"
#include "cpu/simd/interleave.h"
#include "ops/conv/cpu/task.h"

namespace gradops::GRADOPS_ISA {

// `count` pixels from `first` on, `step` apart.
struct PixelRun {
  Index first, count, step = 1;
};

// One problem's array, from some channel on.
template <class E>
struct Pixels {
  using Element = std::remove_const_t<E>;
  using T = Sum<Element>;
  E* data;
  Image image;

  GRADOPS_INLINE Pixels from(Index channel) const { return {data + channel * image.plane, image}; }

  // How many channels to move for all runs before the next ones, so that memory is read in order.
  GRADOPS_INLINE Index channel_block(Index channels) const {
    return image.plane == 1 ? channels : 16;
  }

  // Some channels of these pixels, for fetching. Of a channels-first array, only the part in the
  // first image.
  GRADOPS_INLINE AddressBlock addresses(Range pixels, Range own) const {
    constexpr Index kBytes = sizeof(E);
    const Index channels = own.size();
    if (image.plane == 1) {
      return {address_of(data, pixels.begin * image.channels + own.begin), channels * kBytes,
              pixels.size(), image.channels * kBytes};
    }
    Index batch = pixels.begin;
    const Index pixel = take_coordinate(batch, image.plane);
    return {address_of(data, (batch * image.channels + own.begin) * image.plane + pixel),
            min(pixels.size(), image.plane - pixel) * kBytes, channels, image.plane * kBytes};
  }

  GRADOPS_INLINE void read(PixelRun run, Index channels, T* to, Index pitch) const {
    for_each_part(run, [&](Matrix<E> part, Index done, Index count) {
      copy_to_rows(to + done * pitch, pitch, part, count, channels);
    });
  }

  // The pixels between those of the run must belong to the same task.
  GRADOPS_INLINE void write(PixelRun run, Index channels, const T* from, Index pitch) const {
    for_each_part(run, [&](Matrix<E> part, Index done, Index count) {
      copy_from_rows(part, from + done * pitch, pitch, count, channels);
    });
  }

  // The same to and from scratch in which each channel is a plane.
  GRADOPS_INLINE void read_planes(PixelRun run, Index channels, T* to, Index plane_step) const {
    for_each_part(run, [&](Matrix<E> part, Index done, Index count) {
      to_planes<Element>(part, count, channels, to + done, plane_step);
    });
  }
  GRADOPS_INLINE void write_planes(PixelRun run, Index channels, const T* from,
                                   Index plane_step) const {
    for_each_part(run, [&](Matrix<E> part, Index done, Index count) {
      from_planes(part, count, channels, from + done, plane_step);
    });
  }

  // With what the epilogue makes of an empty sum.
  void fill(Range pixels, Index channels, TileEpilogue<T> epilogue) const {
    for_each_part({pixels.begin, pixels.size()}, [&](Matrix<E> part, Index, Index count) {
      if (image.plane > 1) {
        for (Index c = 0; c < channels; ++c) {
          fill_with(part.data + c * image.plane, count, epilogue.within(c).of_nothing()[0]);
        }
      } else if (epilogue.does_nothing()) {
        zero_pixels(part.data, part.row_step, count, channels);
      } else {
        for (E* pixel = part.data; count > 0; --count, pixel += part.row_step) {
          for (Index c = 0; c < channels; c += kLanes<T>) {
            store(pixel + c, epilogue.across(c).of_nothing(), channels - c);
          }
        }
      }
    });
  }

  // Calls visit(pixels x channels, pixels before, pixels) for the parts of a run within one image.
  template <class Visit>
  GRADOPS_INLINE void for_each_part(PixelRun run, Visit visit) const {
    // A lone pixel's step may be too large to multiply.
    const Index step = run.count > 1 ? run.step : 1;
    if (image.plane == 1) {
      return visit({data + run.first * image.channels, step * image.channels, 1}, 0, run.count);
    }
    for (Index done = 0; done < run.count;) {
      Index batch = run.first + done * step;
      const Index pixel = take_coordinate(batch, image.plane);
      // Only runs of neighbours go on into the next image.
      const Index count = step == 1 ? min(run.count - done, image.plane - pixel) : run.count;
      visit({data + batch * image.channels * image.plane + pixel, step, image.plane}, done, count);
      done += count;
    }
  }
};

template <class E>
Pixels(E*, Image) -> Pixels<E>;

}  // namespace gradops::GRADOPS_ISA
