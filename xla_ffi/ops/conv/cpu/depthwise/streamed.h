// Depthwise layers with so few taps that memory sets their speed. They are read where they lie,
// through a pointer for each slot of a tile, and in the order of memory: all channels of a few
// pixels, then the next pixels.
#pragma once

#include "ops/conv/cpu/depthwise/forward.h"
#include "ops/conv/cpu/depthwise/weight_grad.h"

namespace gradops::GRADOPS_ISA {

// Some neighbouring positions of one phase. Pixel is E, or const E for dy.
template <class E, class Pixel>
struct StreamedStrip {
  PhaseTaps phase;
  const E* const* slots;
  Range channels;
  Index vector_weights;
  Pixel* pixels;  // the results, or dy
  Index step;
  Cursor source_ahead, pixels_ahead;
};

// Calls visit(slots of a run, weights' offset, whether it is a whole run) for one vector.
template <class E, class Pixel, class Visit>
GRADOPS_INLINE void for_each_run(const StreamedStrip<E, Pixel>& strip, Index channel, Visit visit) {
  const auto slots_of = [&](const TapRun& run) __attribute__((always_inline)) {
    return [slots = strip.slots + run.source, channel](int s)
               __attribute__((always_inline)) { return load(slots[s] + channel); };
  };
  for (const TapRun& run : strip.phase.runs) {
    visit.template operator()<kRunTaps>(slots_of(run), run.weight);
  }
  for (const TapRun& run : strip.phase.pairs) {
    visit.template operator()<2>(slots_of(run), run.weight);
  }
  for (const TapRun& run : strip.phase.singles) {
    visit.template operator()<1>(slots_of(run), run.weight);
  }
}

template <class E>
struct StreamedForward {
  using Pixel = E;
  const Sum<E>* weights;
  TileEpilogue<Sum<E>> epilogue;

  template <int kCount>
  GRADOPS_INLINE void run(const StreamedStrip<E, E>& strip, Index channel, Index count,
                          Index first_weight) const {
    Vec<E> sums[kCount];
    GRADOPS_UNROLL
    for (int r = 0; r < kCount; ++r) sums[r] = Vec<E>{};
    for_each_run(strip, channel,
                 [&]<int kTaps>(auto slots, Index weight) __attribute__((always_inline)) {
                   add_run<kTaps>(sums, slots, weights + first_weight + weight, kLanes<E>);
                 });
    const auto finish = epilogue.across(channel);
    E* to = strip.pixels + channel;
    GRADOPS_UNROLL
    for (int r = 0; r < kCount; ++r, to += strip.step) store(to, finish(sums[r]), count);
  }
};

template <class E>
struct StreamedGrad {
  using Pixel = const E;
  Sum<E>* gradients;

  template <int kCount>
  GRADOPS_INLINE void run(const StreamedStrip<E, const E>& strip, Index channel, Index count,
                          Index first_weight) const {
    Vec<E> dy[kCount];
    const E* from = strip.pixels + channel;
    GRADOPS_UNROLL
    for (int r = 0; r < kCount; ++r, from += strip.step) dy[r] = load(from, count);
    for_each_run(strip, channel,
                 [&]<int kTaps>(auto slots, Index weight) __attribute__((always_inline)) {
                   Sum<E>* const to = gradients + first_weight + weight;
                   Vec<E> sums[kTaps] = {};
                   add_correlations(sums, slots, dy);
                   GRADOPS_UNROLL
                   for (int t = 0; t < kTaps; ++t) {
                     store(to + t * kLanes<E>, load(to + t * kLanes<E>) + sums[t]);
                   }
                 });
  }
};

// All channels of kCount positions; or without kWhole, only a last, partial vector.
template <int kCount, bool kWhole, class E, class Pass>
[[gnu::noinline]] void stream_strip(StreamedStrip<E, typename Pass::Pixel>& shared,
                                    const Pass pass) {
  auto strip = shared;
  const Index vectors = strip.channels.size() / kLanes<E>;
  if constexpr (kWhole) {
    for (Index v = 0; v < vectors; ++v) {
      strip.source_ahead.template after<kCount>();
      strip.pixels_ahead.template after<kCount>();
      pass.template run<kCount>(strip, strip.channels.begin + v * kLanes<E>, kLanes<E>,
                                v * strip.vector_weights);
    }
    shared.source_ahead = strip.source_ahead;
    shared.pixels_ahead = strip.pixels_ahead;
  } else {
    pass.template run<kCount>(strip, strip.channels.begin + vectors * kLanes<E>,
                              strip.channels.size() % kLanes<E>, vectors * strip.vector_weights);
  }
}

template <class E, class Pass>
GRADOPS_INLINE void stream_row(StreamedStrip<E, typename Pass::Pixel>& strip, Index width,
                               const Pass& pass) {
  const bool partial = strip.channels.size() % kLanes<E> != 0;
  const auto take = [&]<int kCount>() {
    for (; width >= kCount; width -= kCount) {
      stream_strip<kCount, true>(strip, pass);
      if (partial) stream_strip<kCount, false>(strip, pass);
      strip.slots += kCount;
      strip.pixels += kCount * strip.step;
    }
  };
  // Maps are often a multiple of 7 wide.
  take.template operator()<7>();
  take.template operator()<3>();
  take.template operator()<1>();
}

// Pixels are read in whole vectors, which may reach into the next ones. Those at the array's end
// are therefore read from a copy.
template <class E>
struct StreamedSource {
  const E *array, *zeros, *copy;
  Index first_copied;

  StreamedSource(const DepthwisePlan& plan, const E* source, std::byte* scratch) : array(source) {
    const Index channels = plan.source.channels, padded = round_up(channels, kLanes<E>);
    Index pixels = 1;
    for (const TiledAxis& axis : plan.tiling.axes) pixels *= axis.source_size;
    first_copied = max(0, pixels - ceil_div(padded - channels, channels));
    const Index copied = (pixels - first_copied) * channels;
    E* const staged = plan.tile.staged.in<E>(scratch);
    zero(staged, padded + copied + kLanes<E>);
    convert(staged + padded, source + first_copied * channels, copied);
    zeros = staged, copy = staged + padded;
  }
};

// Points each slot at its pixel, or at a pixel of zeros.
template <class E>
const E* const* point_at_pixels(const DepthwisePlan& plan, const Box& box,
                                const StreamedSource<E> source, std::byte* scratch) {
  const E** const slots = plan.pointers.in<const E*>(scratch);
  const E* const zeros = source.zeros;
  const Index step = plan.tiling.axes[kWidth].segment_step, channels = plan.source.channels;
  Index slot = 0;
  for (const Copy copy : list_copies(plan.tiling, box, plan.tile.copies.in<Copy>(scratch))) {
    while (slot < copy.slot) slots[slot++] = zeros;
    for (Index i = 0; i < copy.count; ++i) {
      slots[slot++] = source.array + (copy.pixel + i * step) * channels;
    }
    for (Index i = copy.count - 1; i >= 0 && copy.pixel + i * step >= source.first_copied; --i) {
      slots[copy.slot + i] = source.copy + (copy.pixel + i * step - source.first_copied) * channels;
    }
  }
  while (slot < plan.tiling.slots) slots[slot++] = zeros;
  return slots;
}

// Calls start_tile(box) before each tile of the slice.
template <class E, class Pass, class Start>
GRADOPS_INLINE void stream(const DepthwisePlan& plan, const DepthwiseTask& task, const E* source,
                           typename Pass::Pixel* pixels, const Pass& pass, std::byte* scratch,
                           Start start_tile) {
  const Tiling& tiling = plan.tiling;
  const StreamedSource<E> readable(plan, source, scratch);
  StreamedStrip<E, typename Pass::Pixel> strip{};
  strip.channels = task.channels;
  strip.vector_weights = plan.panels.offset(0, 1);
  for (Index tile = task.tiles.begin; tile < task.tiles.end; ++tile) {
    const Box box = tile_box(tiling, tile);
    start_tile(box);
    const E* const* const slots = point_at_pixels(plan, box, readable, scratch);
    const List<Rows> phases = list_phase_rows(plan, box, scratch);
    Index position = 0, rows = 0;
    for (int i = 0; i < kAxes; ++i)
      position = position * tiling.axes[i].positions + box.axes[i].begin;
    const auto cursor = [&](const E* array, const Lookahead& ahead) {
      return Cursor{address_of(array, ahead.lead + static_cast<Index>(position * ahead.step)),
                    ahead.rate};
    };
    strip.source_ahead = cursor(source, plan.source_ahead);
    strip.pixels_ahead = cursor(pixels, plan.result_ahead);
    for (const Rows& phase : phases) rows = max(rows, phase.rows.size);
    for (Index i = 0; i < rows; ++i) {
      for (Index p = 0; p < phases.size; ++p) {
        if (i >= phases[p].rows.size) continue;
        const Row row = phases[p].rows[i];
        strip.phase = plan.phases[p];
        strip.slots = slots + row.slot;
        strip.pixels = pixels + row.pixel * plan.result.channels;
        strip.step =
            phases[p].width > 1 ? tiling.axes[kWidth].result_step * plan.result.channels : 0;
        stream_row(strip, phases[p].width, pass);
      }
    }
  }
}

template <class E>
void streamed(const DepthwisePlan& plan, const PassArrays& arrays, Index index,
              std::byte* scratch) {
  const DepthwiseTask task(plan, index);
  const Pixels result{arrays.result.of<E>(task.problem), plan.result};
  const StreamedForward<E> pass{
      arrays.weights.of<Sum<E>>(task.problem) + plan.panels.offset(0, task.vectors.begin),
      arrays.epilogue<Sum<E>>(task.problem)};
  stream(
      plan, task, arrays.source.of<E>(task.problem), result.data, pass, scratch,
      [&](const Box& box) { fill_gaps(plan.tiling, box, result, pass.epilogue, task.channels); });
}

template <class E>
void streamed_grad(const DepthwisePlan& plan, const WeightGradArrays& arrays, Index index,
                   std::byte* scratch) {
  const DepthwiseTask task(plan, index);
  const StreamedGrad<E> pass{plan.sums.in<Sum<E>>(scratch)};
  zero(pass.gradients, plan.panels.offset(0, task.vectors.size()));
  stream(plan, task, arrays.x.of<E>(task.problem), arrays.dy.of<E>(task.problem), pass, scratch,
         [](const Box&) {});
  write_gradients<E>(plan, task, pass.gradients, arrays.dw);
}

}  // namespace gradops::GRADOPS_ISA
