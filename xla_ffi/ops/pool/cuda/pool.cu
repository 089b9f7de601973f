// Pools, their gradients and col2im: a thread makes one pack of one result, by showing a box of
// source pixels to a small reducer. Gradients gather too, so nothing needs an atomic.
#include <cmath>

#include "ops/pool/cuda/shape.h"

namespace gradops::cuda {
namespace {

constexpr Index kMostSetImages = 8;

template <class E, class I, int V, PoolPass kPass>
struct Pool {
  using T = Sum<E>;
  using Sums = Pack<T, V>;
  using Codes = Pack<std::int32_t, V>;
  static constexpr bool kBackward = is_backward(kPass);
  using HoldsDoubles = std::is_same<E, double>;

  PoolShape<I> shape;
  Input<E, I> source;
  Winners<I> winners;
  E* result;
  // A thread takes the same place in several images, for which it finds its sources once.
  Divider<I> image_sets;
  I set_images, image_results;

  GRADOPS_DEVICE void operator()(const I item) const {
    I rest = item;
    const auto take = [&](const PoolAxis<I>& axis) -> I {
      return axis.absent ? 0 : (kBackward ? axis.input : axis.output).take(rest);
    };
    const I channel = shape.packs.take(rest) * V;
    const I w = take(shape.width), h = take(shape.height), d = take(shape.depth);
    const I in_image = item * V - rest * image_results, images = shape.batch.divisor;
    const I first = image_sets.take(rest) * set_images, problem = rest;
    const Sources<I> ds = shape.template sources<kBackward>(shape.depth, d);
    const Sources<I> hs = shape.template sources<kBackward>(shape.height, h);
    const Sources<I> ws = shape.template sources<kBackward>(shape.width, w);
    GRADOPS_NO_UNROLL
    for (I image = first; image < smaller(first + set_images, images); ++image) {
      const I own = image * image_results + in_image;
      store(result + (problem * images * image_results + own),
            make(problem, image * shape.image_stride + channel, own, d, h, w, ds, hs, ws));
    }
  }

  // `corner` is the offset of the image's first source, and `own` the result's, in the problem.
  GRADOPS_DEVICE Sums make(I problem, I corner, I own, I d, I h, I w, const Sources<I>& ds,
                           const Sources<I>& hs, const Sources<I>& ws) const {
    const I first_winner = problem * winners.problem_step, own_winner = first_winner + own;

    // visit(values, offset, code, d, h, w), in row-major order for a forward pass.
    const auto for_each_source = [&](auto visit) {
      for (I i = 0; i < ds.count; ++i) {
        for (I j = 0; j < hs.count; ++j) {
          const I row =
              corner + ds.offset + i * ds.offset_step + hs.offset + j * hs.offset_step + ws.offset;
          const I code = ds.code + i * ds.code_step + hs.code + j * hs.code_step + ws.code;
          for (I k = 0; k < ws.count; ++k) {
            const I offset = row + k * ws.offset_step;
            visit(load<V>(source.of(problem) + offset), offset,
                  std::int32_t(code + k * ws.code_step), ds.first + i * ds.step,
                  hs.first + j * hs.step, ws.first + k * ws.step);
          }
        }
      }
    };

    Sums made{};
    if constexpr (kPass == PoolPass::kMax) {
      const bool empty = ds.count == 0 || hs.count == 0 || ws.count == 0;
      Codes winner = broadcast<V>(empty ? -1 : std::int32_t(ds.code + hs.code + ws.code));
      made = broadcast<V>(T(-INFINITY));
      for_each_source([&](const Sums& values, I, std::int32_t code, auto...) {
        GRADOPS_UNROLL
        for (int i = 0; i < V; ++i) {
          // Ties keep the first; a NaN always takes over.
          if (values[i] > made[i] || values[i] != values[i]) made[i] = values[i], winner[i] = code;
        }
      });
      if (winners.data) winners.put(own_winner, winner);
    } else if constexpr (kPass == PoolPass::kGatherWinners) {
      const Codes winner = winners.template get<V>(own_winner);
      for_each_source([&](const Sums& values, I, std::int32_t code, auto...) {
        GRADOPS_UNROLL
        for (int i = 0; i < V; ++i) made[i] = winner[i] == code ? values[i] : made[i];
      });
    } else if constexpr (kPass == PoolPass::kScatterWinners) {
      for_each_source([&](const Sums& values, I offset, std::int32_t code, auto...) {
        const Codes winner = winners.template get<V>(first_winner + offset);
        GRADOPS_UNROLL
        for (int i = 0; i < V; ++i) made[i] += winner[i] == code ? values[i] : 0;
      });
    } else if constexpr (kPass == PoolPass::kAverage) {
      LongSum<T, V> sum;
      for_each_source([&](const Sums& values, auto...) { sum.add(values); });
      made = divided(sum.sums(), shape.template cells<T>(d, h, w));
    } else if constexpr (kPass == PoolPass::kAverageGrad) {
      // Neighbouring windows mostly share their divisor, and so one division.
      Sums alike{};
      T divisor = 0;
      for_each_source([&](const Sums& values, I, std::int32_t, I at_d, I at_h, I at_w) {
        const T cells = shape.template cells<T>(at_d, at_h, at_w);
        if (cells != divisor && divisor != 0) made += divided(alike, divisor), alike = {};
        divisor = cells;
        alike += values;
      });
      if (divisor != 0) made += divided(alike, divisor);
    } else {
      for_each_source([&](const Sums& values, auto...) { made += values; });
    }
    return made;
  }
};

template <PoolPass kPass>
void launch_pass(const PoolCall& call, const Device& device) {
  const Window& window = call.geometry.window;
  const Index results = (is_backward(kPass) ? window.input_pixels() : window.output_pixels()) *
                        call.geometry.channels;
  if (results == 0) return;
  with_element(device.element, [&]<class E>() {
    with_pool_index_and_pack<E>(call, [&]<class I, int V>() {
      const PoolShape<I> shape = make_shape<I>(call, V);
      const Index images = shape.batch.divisor, image_results = results / images;
      const Index set_images = even_piece(
          images, clamp(call.problems * results / V / wanted_threads(), 1, kMostSetImages));
      const Index image_sets = ceil_div(images, set_images);
      const Pool<E, I, V, kPass> work{
          shape,         call.source,     call, static_cast<E*>(call.result.data), image_sets,
          I(set_images), I(image_results)};
      launch_each<I>(device, work, call.problems * image_sets * image_results / V);
    });
  });
}

}  // namespace

void launch_pool(const PoolCall& call, const Device& device) {
  switch (call.pass) {
    case PoolPass::kMax:
      return launch_pass<PoolPass::kMax>(call, device);
    case PoolPass::kGatherWinners:
      return launch_pass<PoolPass::kGatherWinners>(call, device);
    case PoolPass::kScatterWinners:
      return launch_pass<PoolPass::kScatterWinners>(call, device);
    case PoolPass::kAverage:
      return launch_pass<PoolPass::kAverage>(call, device);
    case PoolPass::kAverageGrad:
      return launch_pass<PoolPass::kAverageGrad>(call, device);
    default:
      return launch_pass<PoolPass::kCol2im>(call, device);
  }
}

}  // namespace gradops::cuda
