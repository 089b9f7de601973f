// The windows of any pool, sliding or adaptive, as the general kernels use them.
#pragma once

#include "common/check.h"
#include "cuda/indexing.h"
#include "cuda/launch.h"
#include "cuda/pack.h"
#include "ops/pool/cuda/plan.h"

namespace gradops::cuda {

template <class I>
struct PoolAxis : WindowAxis<I> {
  I counted_end;  // of the cells that a divisor with padding counts
  I code_unit;    // a winner's code is the sum of its taps, or adaptive positions, times these
  I source_stride, tap_stride;  // in elements; only col2im's sources depend on the tap
  bool absent;

  PoolAxis(const Axis& axis)
      : WindowAxis<I>(axis),
        counted_end(static_cast<I>(axis.input + axis.high)),
        absent(axis.input == 1 && axis.output == 1 && axis.window == 1 && axis.low == 0 &&
               axis.high >= 0) {}
};

// The sources of a result along one axis, as offsets and codes that step evenly.
template <class I>
struct Sources {
  I first, count, step;
  I offset, offset_step, code, code_step;
};

template <class I>
struct PoolShape {
  Divider<I> packs, batch;
  PoolAxis<I> depth, height, width;
  I image_stride;
  bool adaptive, count_padding;
  double divisor;

  template <bool kBackward>
  GRADOPS_DEVICE Sources<I> sources(const PoolAxis<I>& axis, I at) const {
    if (axis.absent) return {0, 1, 0, 0, 0, 0, 0};
    Span<I> span;
    I step = 1, tap_step = 1;
    if (adaptive) {
      span =
          kBackward ? overlap(at, axis.input, axis.outputs) : overlap(at, axis.output, axis.inputs);
    } else {
      span = kBackward ? axis.read_by(at) : axis.reads(at);
      // A step that is never taken could overflow.
      step = span.count < 2 ? 0 : kBackward ? -axis.output_period.divisor : axis.dilation.divisor;
      tap_step = span.count < 2 ? 0 : kBackward ? axis.tap_period.divisor : 1;
    }
    return {span.first,
            span.count,
            step,
            span.first * axis.source_stride + span.tap * axis.tap_stride,
            step * axis.source_stride + tap_step * axis.tap_stride,
            span.tap * axis.code_unit,
            tap_step * axis.code_unit};
  }

  // The divisor of the average at an output.
  template <class T>
  GRADOPS_DEVICE T cells(I d, I h, I w) const {
    if (divisor != 0) return static_cast<T>(divisor);
    return T(cells(depth, d)) * T(cells(height, h)) * T(cells(width, w));
  }

 private:
  // The cells, of `to`, that cell `at`, of `from`, overlaps.
  GRADOPS_DEVICE static Span<I> overlap(I at, const Divider<I>& from, I to) {
    const I first = from.floor(at * to);
    return {first, from.ceil((at + 1) * to) - first, first};
  }

  GRADOPS_DEVICE I cells(const PoolAxis<I>& axis, I at) const {
    if (axis.absent) return 1;
    const I count = adaptive        ? overlap(at, axis.output, axis.inputs).count
                    : count_padding ? axis.taps_before(at, axis.counted_end)
                                    : axis.reads(at).count;
    return larger<I>(count, 1);
  }
};

template <class I>
struct Winners {
  void* data;
  I problem_step;
  bool in_bytes;

  Winners(const PoolCall& call)
      : data(call.winners.data),
        problem_step(static_cast<I>(call.winners.problem_step)),
        in_bytes(call.winner_bytes == 1) {}

  template <int V>
  GRADOPS_DEVICE Pack<std::int32_t, V> get(I offset) const {
    if (in_bytes)
      return convert<std::int32_t>(read<V>(static_cast<const std::uint8_t*>(data) + offset));
    return read<V>(static_cast<const std::int32_t*>(data) + offset);
  }

  template <int V>
  GRADOPS_DEVICE void put(I offset, const Pack<std::int32_t, V>& codes) const {
    if (in_bytes)
      return write(static_cast<std::uint8_t*>(data) + offset, convert<std::uint8_t>(codes));
    write(static_cast<std::int32_t*>(data) + offset, codes);
  }
};

template <class T, int V>
GRADOPS_DEVICE Pack<T, V> divided(Pack<T, V> sums, T divisor) {
  GRADOPS_UNROLL
  for (int i = 0; i < V; ++i) sums[i] /= divisor;
  return sums;
}

// A long average adds its blocks in float64, which keeps its rounding error small.
template <class T, int V>
struct LongSum {
  static constexpr int kBlock = 64;
  Pack<T, V> block{};
  Pack<double, V> total{};
  int in_block = 0;
  bool is_long = false;

  GRADOPS_DEVICE void add(const Pack<T, V>& values) {
    block += values;
    if (++in_block < kBlock) return;
    total += convert<double>(block);
    block = {}, in_block = 0, is_long = true;
  }
  GRADOPS_DEVICE Pack<T, V> sums() const {
    Pack<T, V> all = block;
    if (is_long) all += convert<T>(total);
    return all;
  }
};

// Channels-first columns are planes of one channel each, with the taps outermost.
template <class I>
PoolShape<I> make_shape(const PoolCall& call, int pack) {
  const Window& window = call.geometry.window;
  const auto& axes = window.axes;
  const Index channels = call.channels_first ? 1 : call.geometry.channels;
  const Index images = axes[0].input * (call.geometry.channels / channels);
  PoolShape<I> shape{
      channels / pack,    images,      axes[1], axes[2], axes[3], 0, call.geometry.adaptive,
      call.count_padding, call.divisor};
  const bool backward = is_backward(call.pass), columns = call.pass == PoolPass::kCol2im;
  const Index image_outputs = axes[1].output * axes[2].output * axes[3].output;
  const Index tap_stride = !columns ? 0 : call.channels_first ? image_outputs : channels;
  const Index outer_taps = call.channels_first ? window.taps() : 1;
  Index stride = columns ? channels * window.taps() / outer_taps : channels, code_unit = 1;
  PoolAxis<I>* const spatial[] = {nullptr, &shape.depth, &shape.height, &shape.width};
  for (int i = kWidth; i > 0; --i) {
    spatial[i]->code_unit = static_cast<I>(code_unit);
    spatial[i]->source_stride = static_cast<I>(stride);
    spatial[i]->tap_stride = static_cast<I>(code_unit * tap_stride);
    stride *= backward ? axes[i].output : axes[i].input;
    code_unit *= !call.geometry.adaptive ? axes[i].window : backward ? 0 : axes[i].input;
  }
  shape.image_stride = static_cast<I>(stride * outer_taps);
  return shape;
}

inline double largest_index(const PoolCall& call) {
  const Window& window = call.geometry.window;
  const Index channels = call.geometry.channels;
  const double columns =
      1.0 * window.output_pixels() * (call.pass == PoolPass::kCol2im ? window.taps() : 1);
  double largest =
      std::max({1.0 * call.problems * channels * std::max<double>(window.input_pixels(), columns),
                window_reach(window), 1.0 * window.taps()});
  for (int i = 1; call.geometry.adaptive && i < kAxes; ++i) {
    largest = std::max(largest, 1.0 * window.axes[i].input * window.axes[i].output);
    require(largest < 0x1p62,
            "an adaptive pool's input size times its output size must be below 2**62");
  }
  return largest;
}

template <class E, class Visit>
void with_pool_index_and_pack(const PoolCall& call, Visit visit) {
  with_index_and_pack<E>({largest_index(call),
                          {call.channels_first ? 1 : call.geometry.channels},
                          {call.source.data, call.result.data, call.winners.data}},
                         visit);
}

}  // namespace gradops::cuda
