// A small square window whose size and stride are known at compile time, and how a pass over it is
// shared out among threads.
//
// A thread takes a strip of columns for one pack of channels, and walks down a segment of its rows.
// At each step it loads the source rows that are new, adds them to every result row that is still
// open, and stores the rows that they complete. So a source pixel is loaded once, but for the few
// that neighbouring strips and segments share.
#pragma once

#include "cuda/indexing.h"
#include "cuda/launch.h"
#include "cuda/pack.h"

namespace gradops::cuda {

// How a thread works: on Strip of the window's outputs and Pack channels, with loads Ahead steps
// before their use, for Steps steps on a large array.
template <int Strip, int Pack, int Ahead, int Steps>
struct Tuning {
  static constexpr int kStrip = Strip, kPack = Pack, kAhead = Ahead, kSteps = Steps;
};

template <class E, class OfFloats, class OfHalves>
using ByType = std::conditional_t<sizeof(E) == 4, OfFloats, OfHalves>;

// If Transposed, the window's outputs are the source, and the result is shaped like its input. A
// forward pass may have Depth taps along the depth.
template <int Size, int Stride, bool Transposed, class Tuned, int Depth = 1>
struct Stencil {
  static constexpr int kSize = Size, kStride = Stride, kDepth = Depth, kThreads = 128;
  static constexpr int kStrip = Tuned::kStrip, kPack = Tuned::kPack;
  static constexpr int kAhead = Tuned::kAhead, kSteps = Tuned::kSteps;
  static constexpr bool kTransposed = Transposed;
  static_assert(kSize >= kStride && (kDepth == 1 || !kTransposed));

  // How many later windows overlap a window.
  static constexpr int kHalo = (kSize - 1) / kStride;
  // Of one step.
  static constexpr int kSourceRows = kTransposed ? 1 : kStride;
  static constexpr int kResultRows = kTransposed ? kStride : 1;
  static constexpr int kOpenRows = kTransposed ? kSize : kHalo + 1;
  static constexpr int kSourceColumns =
      kTransposed ? kStrip + kHalo : (kStrip - 1) * kStride + kSize;
  static constexpr int kResultColumns = kStrip * kResultRows;

  // The tap that links one of a step's source rows to an open row. Negative if none does.
  GRADOPS_INLINE static constexpr int row_tap(int source, int open) {
    return kTransposed ? open : kSize - kStride + source - open * kStride;
  }
  // The source column that a tap links to a result column. Negative if there is none.
  GRADOPS_INLINE static constexpr int source_column(int result, int tap) {
    if (!kTransposed) return result * kStride + tap;
    const int reach = result - tap + kHalo * kStride;
    return reach % kStride == 0 ? reach / kStride : -1;
  }

  // Whether it is this window's. Every output must have a real input, and none a cropped one.
  static bool fits(const Window& window) {
    for (int i = 1; i < kAxes; ++i) {
      const Axis& axis = window.axes[i];
      if (i > 1 && (axis.window != kSize || axis.stride != kStride)) return false;
      if (axis.dilation != 1 && axis.window > 1) return false;
      const Index last = (axis.output - 1) * axis.stride - axis.low;
      if (axis.low < 0 || axis.low >= axis.window || last >= axis.input) return false;
      if (axis.high < 0 && last + axis.window > axis.input + axis.high) return false;
    }
    const Axis& depth = window.axes[1];
    return kTransposed ? depth.window == depth.stride && depth.window <= (kSize == 2 ? 2 : 1)
                       : depth.window == kDepth;
  }
};

// Step or strip i starts at source i * (sources in one) + source_origin, and the same for results.
struct StencilAxis {
  int sources, results, source_origin, result_origin;
};

// Where a thread works.
struct Walk {
  int problem, example, plane, channel;
  int source_column, result_column;     // the strip's first, which may lie in the padding
  int begin, end;                       // the steps whose results it stores
  unsigned real_sources, real_results;  // a bit for each of the strip's columns that exists
};

// A pixel of a strip, in any array of the source's or the result's shape.
struct Place {
  int row_offset, column;
  Index channels;
  bool real;  // not padding, nor another thread's

  template <int N, class E>
  GRADOPS_DEVICE Raw<E, N> read(const E* array, Raw<E, N> blank = {}) const {
    const E* const pixel = in(array);
    if (real) blank = read_raw<N>(pixel);
    return blank;
  }
  template <int N, class E>
  GRADOPS_DEVICE void write(E* array, const Raw<E, N>& pack) const {
    E* const pixel = in(array);
    if (real) write_raw<N>(pixel, pack);
  }

  // Pixel by pixel, so that a row's places share their sums.
  template <class E>
  GRADOPS_DEVICE E* in(E* array) const {
    array = displaced(array, row_offset);
    GRADOPS_UNROLL
    for (int c = 0; c < column; ++c) array = displaced(array, channels);
    return array;
  }
};

template <class S>
struct StencilShape {
  StencilAxis height, width;
  int channels, source_planes, depth_low, steps, segment_steps, source_pitch, result_pitch;
  Index pixel_pitch;
  Divider<int> packs, strips, segments, planes, batch, depth_stride;

  StencilShape(const Window& window, Index channel_count, Index problems)
      : channels(int(channel_count)),
        pixel_pitch(channel_count),
        packs(channel_count / S::kPack),
        batch(window.axes[0].input) {
    const Axis &depth = window.axes[1], &rows = window.axes[2], &columns = window.axes[3];
    source_planes = int(S::kTransposed ? depth.output : depth.input);
    planes = S::kTransposed ? depth.input : depth.output;
    depth_low = int(depth.low), depth_stride = depth.stride;
    height = along(rows, S::kTransposed ? 0 : S::kSize - S::kStride);
    width = along(columns, S::kTransposed ? -S::kHalo : 0);
    source_pitch = width.sources * channels, result_pitch = width.results * channels;
    steps = int(ceil_div(height.results - height.result_origin, S::kResultRows));
    strips = ceil_div(width.results - width.result_origin, S::kResultColumns);
    // Long segments reload the fewest rows, but a small array needs short ones to fill the GPU.
    const Index columns_of_threads =
        problems * batch.divisor * planes.divisor * strips.divisor * packs.divisor;
    const Index enough = ceil_div(steps, ceil_div(wanted_threads() / 4, columns_of_threads));
    cut(min(max(enough, S::kHalo + 1), S::kSteps));
  }

  void cut(Index most_steps) {
    segment_steps = int(even_piece(steps, most_steps));
    segments = ceil_div(steps, segment_steps);
  }

  // Of one problem and one pack.
  Index walks() const {
    return Index{batch.divisor} * planes.divisor * segments.divisor * strips.divisor;
  }

  // `index` counts the walks of all problems.
  GRADOPS_DEVICE Walk walk(int index, int channel) const {
    const int strip = strips.take(index), begin = segments.take(index) * segment_steps;
    const int plane = planes.take(index), example = batch.take(index);
    const int source_column = strip * S::kStrip * S::kSourceRows + width.source_origin;
    const int result_column = strip * S::kResultColumns + width.result_origin;
    return {index,
            example,
            plane,
            channel,
            source_column,
            result_column,
            begin,
            smaller(begin + segment_steps, steps),
            real_columns(source_column, S::kSourceColumns, width.sources),
            real_columns(result_column, S::kResultColumns, width.results)};
  }

  // The first source plane of a result plane, and the tap along the depth that links them.
  GRADOPS_DEVICE int source_plane(const Walk& walk) const {
    return S::kTransposed ? depth_stride.floor(walk.plane + depth_low)
                          : walk.plane * depth_stride.divisor - depth_low;
  }
  GRADOPS_DEVICE int depth_tap(const Walk& walk) const {
    return S::kTransposed ? walk.plane + depth_low - source_plane(walk) * depth_stride.divisor : 0;
  }

  GRADOPS_DEVICE int source_row(int step) const {
    return step * S::kSourceRows + height.source_origin;
  }
  GRADOPS_DEVICE int result_row(int step) const {
    return step * S::kResultRows + height.result_origin;
  }

  // Of the strip's first pixel in a row, within the problem. For a row that does not exist, the
  // arithmetic may wrap round.
  GRADOPS_DEVICE int source_offset(const Walk& walk, int plane, int row) const {
    const auto lines = unsigned(walk.example * source_planes + plane) * height.sources;
    const auto first = (lines * width.sources + walk.source_column) * channels + walk.channel;
    return int(first + unsigned(row) * source_pitch);
  }
  GRADOPS_DEVICE int result_offset(const Walk& walk, int row) const {
    const auto lines = unsigned(walk.example * planes.divisor + walk.plane) * height.results;
    const auto first = (lines * width.results + walk.result_column) * channels + walk.channel;
    return int(first + unsigned(row) * result_pitch);
  }

  GRADOPS_DEVICE Place place(int row_offset, int column, unsigned real_columns) const {
    return {row_offset, column, pixel_pitch, (real_columns >> column & 1) != 0};
  }

  // Loads a step's pixels of one plane, each by read(place).
  template <class Pixel, class Read>
  GRADOPS_DEVICE void fetch(Pixel (&pixels)[S::kSourceRows][S::kSourceColumns], const Walk& walk,
                            int plane, int step, Read read) const {
    // Only the rows that the walk's own results need.
    const int above = S::kTransposed ? S::kHalo : S::kSize - S::kStride;
    const int first = larger(source_row(walk.begin) - above, 0);
    const int end = smaller(source_row(walk.end), height.sources);
    const int rows = within(plane, source_planes) ? larger(end - first, 0) : 0;
    GRADOPS_UNROLL
    for (int r = 0; r < S::kSourceRows; ++r) {
      const int row = source_row(step) + r, offset = source_offset(walk, plane, row);
      const unsigned real = within(row - first, rows) ? walk.real_sources : 0;
      GRADOPS_UNROLL
      for (int c = 0; c < S::kSourceColumns; ++c) pixels[r][c] = read(place(offset, c, real));
    }
  }

 private:
  GRADOPS_DEVICE static unsigned real_columns(int first, int count, int size) {
    return ((1u << smaller(larger(size - first, 0), count)) - 1) & (~0u << larger(-first, 0));
  }

  static StencilAxis along(const Axis& axis, int shift) {
    const int input = int(axis.input), output = int(axis.output), low = int(axis.low);
    if (S::kTransposed) return {output, input, low / S::kStride + shift, -(low % S::kStride)};
    return {input, output, shift - low, 0};
  }
};

// Calls use(buffer, step, refill) for the steps before `end`, and at least for the first, where
// fetch(buffer, step) has filled the buffer. `use` calls refill() once it has taken what it needs,
// so that the loads of the next kAhead steps are in flight during its arithmetic.
template <int kAhead, class Buffer, class Fetch, class Use>
GRADOPS_DEVICE void for_each_step(int step, int end, Fetch fetch, Use use) {
  constexpr int kBuffers = kAhead > 0 ? kAhead : 1;
  Buffer buffers[kBuffers];
  if constexpr (kAhead > 0) {
    GRADOPS_UNROLL
    for (int i = 0; i < kAhead; ++i) fetch(buffers[i], step + i);
  }
  GRADOPS_NO_UNROLL
  while (true) {
    // The buffers take turns, since to move one would be to wait for its loads.
    GRADOPS_UNROLL
    for (int i = 0; i < kBuffers; ++i) {
      if (kAhead == 0) fetch(buffers[i], step);
      use(buffers[i], step, [&] {
        if (kAhead > 0) fetch(buffers[i], step + kAhead);
      });
      if (++step >= end) return;
    }
  }
}

// Stencils in the order in which they are tried.
template <class... S>
struct Stencils {};

// The arrays of a call.
struct StencilDemands {
  const Window& window;
  Index problems, channels;
  Element element;
  bool aligned;
};

template <class E, class... S, class Visit>
bool visit_first(Stencils<S...>, const StencilDemands& demands, Visit visit) {
  return ((demands.channels % S::kPack == 0 && S::fits(demands.window) &&
           (visit.template operator()<E, S>(), true)) ||
          ...);
}

struct OnlyLook {
  template <class E, class S>
  void operator()() const {}
};

// Calls visit.operator()<element type, stencil>() with the first of Table<element type> that
// serves the call, and returns whether there is one. Stencils index with 32 bits, and sum floats.
template <template <class> class Table, class Visit>
bool with_stencil(const StencilDemands& demands, Visit visit) {
  const Window& window = demands.window;
  constexpr double kOverhang = 64;  // pixels by which a strip may pass the end of a row, at most
  const Index pixels = max(window.input_pixels(), window.output_pixels());
  const double largest = (1.0 * demands.problems * pixels + kOverhang) * demands.channels;
  const bool empty = demands.problems == 0 || demands.channels == 0 || window.input_pixels() == 0 ||
                     window.output_pixels() == 0;
  if (empty || !demands.aligned ||
      std::max(largest, window_reach(window)) >= largest_narrow_index()) {
    return false;
  }
  bool found = false;
  with_element(demands.element, [&]<class E>() {
    if constexpr (!std::is_same_v<E, double>) {
      found = visit_first<E>(Table<E>{}, demands, visit);
    }
  });
  return found;
}

}  // namespace gradops::cuda
