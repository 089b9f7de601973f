// Channels-first depthwise layers with neighbours along the width in the lanes, so that nothing is
// transposed. A tile's lists and padding are made once, and serve one channel after another.
#include "cpu/simd/define_kernels.h"
#include "ops/conv/cpu/planar/plan.h"
#include "ops/conv/cpu/stage.h"

namespace gradops::GRADOPS_ISA {

struct PlanarTask {
  Range channels, tiles;
  Index slice, problem;

  PlanarTask(const PlanarPlan& plan, Index index) {
    channels =
        piece(take_coordinate(index, plan.channel_blocks), plan.channel_block, plan.channels);
    slice = take_coordinate(index, plan.slices.count);
    tiles = plan.slices.tiles_of(slice);
    problem = index;
  }
};

// Fetch the next channel's share of a tile while this one's is worked on.
struct PlanesAhead {
  Cursor source, result;

  template <int kVectors>
  GRADOPS_INLINE void after() {
    source.after<kVectors>();
    result.after<kVectors>();
  }
};

// A last vector overlaps the one before.
template <class E>
GRADOPS_INLINE void copy_every_other(Sum<E>* to, const E* from, Index count) {
  const Index last = count - kLanes<E>;
  if (last < 0) return store(to, load_spaced<2>(from, count), count);
  for (Index i = 0; i < last; i += kLanes<E>)
    store(to + i, load_spaced<2>(from + 2 * i, kLanes<E>));
  store(to + last, load_spaced<2>(from + 2 * last, kLanes<E>));
}

// Calls start_tile(box), which returns the tile's number of vectors, whenever the place in the
// image changes. Calls visit(channel, staged source, result's plane, ahead) for each plane's tile.
template <class E, class Result, class Start, class Visit>
GRADOPS_INLINE void for_each_plane(const PlanarPlan& plan, const PlanarTask& task, const E* source,
                                   Result* result, std::byte* scratch, Start start_tile,
                                   Visit visit) {
  const Tiling& tiling = plan.tiling;
  Sum<E>* const staged = plan.tile.staged.in<Sum<E>>(scratch);
  const bool is_strided = tiling.axes[kWidth].segment_step > 1;
  List<Copy> copies;
  Range read{}, written{};
  Index vectors = 1;
  for (Index index = task.tiles.begin; index < task.tiles.end; ++index) {
    Index image = index;
    const Index tile = take_coordinate(image, tiling.tiles);
    if (tiling.tiles > 1 || index == task.tiles.begin) {
      const Box box = tile_box(tiling, tile);
      copies = list_copies(tiling, box, plan.tile.copies.in<Copy>(scratch));
      zero(staged, tiling.slots + kLanes<E>);
      read = source_range(tiling, box), written = result_range(tiling, box);
      vectors = max(1, start_tile(box));
    }
    const Index source_rate = ceil_div(read.size() * sizeof(E), vectors);
    const Index result_rate = ceil_div(written.size() * sizeof(E), vectors);
    for (Index channel = task.channels.begin; channel < task.channels.end; ++channel) {
      const Index plane = image * plan.channels + channel;
      const E* const from = source + plane * plan.source_plane;
      Result* const to = result + plane * plan.result_plane;
      if (is_strided) {
        for (const Copy copy : copies)
          copy_every_other(staged + copy.slot, from + copy.pixel, copy.count);
      } else {
        for (const Copy copy : copies) convert(staged + copy.slot, from + copy.pixel, copy.count);
      }
      visit(channel, staged, to,
            PlanesAhead{{address_of(from, plan.source_plane + read.begin), source_rate},
                        {address_of(to, plan.result_plane + written.begin), result_rate}});
    }
  }
}

// By channel, and then in the order of the tiling's taps.
template <class E>
void pack_planar(const PlanarPlan& plan, const void* weights, void* packed) {
  Sum<E>* to = static_cast<Sum<E>*>(packed);
  for (Index channel = 0; channel < plan.channels; ++channel) {
    const E* const filter = static_cast<const E*>(weights) + channel * plan.weight_steps.output;
    for (Index tap : plan.tiling.tap_weights)
      *to++ = load_one(filter + tap * plan.weight_steps.tap);
  }
}

// A row's last vector overlaps the one before. The list is padded with its last entry.
template <class E>
List<PlanarVector> list_planar_vectors(const Tiling& tiling, const Box& box, const Phase& phase,
                                       Row* row_storage, PlanarVector* storage) {
  const Rows rows = list_rows(tiling, box, phase, row_storage);
  const Index step = tiling.axes[kWidth].result_step, last = max(0, rows.width - kLanes<E>);
  const Index results = result_box(tiling, box).axes[kWidth].size();
  Index count = 0;
  for (const Row& row : rows.rows) {
    for (Index begin = 0; begin < rows.width; begin += kLanes<E>) {
      const Index i = min(begin, last);
      storage[count++] = {row.slot + i, row.pixel + i * step, results - i * step};
    }
  }
  for (Index i = 0; count > 0 && i < kPlanarVectors - 1; ++i)
    storage[count + i] = storage[count - 1];
  return {storage, count};
}

// kPhases neighbouring phases take turns along the width.
template <int kPhases, class E>
[[gnu::noinline]] void filter_plane(List<PlanarVector> vectors, const Phase* phases,
                                    const Index* tap_slots, const Sum<E>* staged,
                                    const Sum<E>* weights, VectorEpilogue<Sum<E>> finish, E* result,
                                    PlanesAhead& shared) {
  constexpr int kVectors = kPlanarVectors / kPhases, kCount = kLanes<E>;
  PlanesAhead ahead = shared;
  for (const PlanarVector* own = vectors.begin(); own < vectors.end(); own += kVectors) {
    ahead.after<kVectors>();
    Vec<E> sums[kPhases][kVectors];
    const Sum<E>* sources[kVectors];
    GRADOPS_UNROLL
    for (int v = 0; v < kVectors; ++v) sources[v] = staged + own[v].slot;
    GRADOPS_UNROLL
    for (int p = 0; p < kPhases; ++p) {
      GRADOPS_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[p][v] = Vec<E>{};
      Index tap = phases[p].taps.begin;
      do {
        const Index slot = tap_slots[tap];
        const Sum<E> weight = weights[tap];
        GRADOPS_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[p][v] += load(sources[v] + slot) * weight;
      } while (++tap < phases[p].taps.end);
    }
    GRADOPS_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      E* const to = result + own[v].pixel;
      const Index count = own[v].count;
      if constexpr (kPhases == 1) {
        store(to, finish(sums[0][v]), count);
      } else {
        const Vec<E> even = finish(sums[0][v]), odd = finish(sums[1][v]);
        store(to, shuffle<Sum<E>, interleaved<1, kCount, false, kCount>>(even, odd), count);
        if (count <= kCount) continue;
        store(to + kCount, shuffle<Sum<E>, interleaved<1, kCount, true, kCount>>(even, odd),
              count - kCount);
      }
    }
  }
  shared = ahead;
}

template <class E>
void planar(const PlanarPlan& plan, const PassArrays& arrays, Index index, std::byte* scratch) {
  using T = Sum<E>;
  const PlanarTask task(plan, index);
  const Tiling& tiling = plan.tiling;
  const Index turns = tiling.axes[kWidth].result_step, row_kinds = tiling.phases.size / turns;
  const TileEpilogue<T> epilogue = arrays.epilogue<T>(task.problem);
  List<PlanarVector> lists[kMostPlanarStride * kMostPlanarStride];
  const auto start_tile = [&](const Box& box) {
    Index count = 0;
    for (Index i = 0; i < row_kinds; count += lists[i++].size) {
      lists[i] = list_planar_vectors<E>(
          tiling, box, tiling.phases[i * turns], plan.tile.rows.in<Row>(scratch),
          plan.vectors.in<PlanarVector>(scratch) + count + i * kPlanarVectors);
    }
    return count;
  };
  const auto filter = turns == 1 ? filter_plane<1, E> : filter_plane<2, E>;
  for_each_plane(plan, task, arrays.source.of<E>(task.problem), arrays.result.of<E>(task.problem),
                 scratch, start_tile,
                 [&](Index channel, const T* staged, E* result, PlanesAhead ahead) {
                   const T* const weights =
                       arrays.weights.of<T>(task.problem) + channel * tiling.tap_slots.size;
                   for (Index i = 0; i < row_kinds; ++i) {
                     filter(lists[i], &tiling.phases[i * turns], tiling.tap_slots.data, staged,
                            weights, epilogue.within(channel), result, ahead);
                   }
                 });
}

// Adds a plane's tile to the gradients of up to kTaps taps, which have a vector each.
template <int kTaps, class E>
[[gnu::noinline]] void correlate_plane(const Rows rows, List<Index> tap_slots, const Sum<E>* staged,
                                       const E* dy, Sum<E>* gradients, PlanesAhead ahead) {
  constexpr Index kCount = kLanes<E>;
  Vec<E> sums[kTaps];
  Index slots[kTaps];
  GRADOPS_UNROLL
  for (int t = 0; t < kTaps; ++t)
    sums[t] = Vec<E>{}, slots[t] = tap_slots[min(t, tap_slots.size - 1)];
  const Index whole = rows.width & -kCount, rest = rows.width - whole;
  // Beyond a row's end lie inputs that it does not read, and zero times an infinity is not zero.
  const Ints<E> in_row = lane_numbers<E>() < static_cast<LaneInt<E>>(rest);
  for (const Row& row : rows.rows) {
    const Sum<E>* x = staged + row.slot;
    const E* errors = dy + row.pixel;
    for (const E* const end = errors + whole; errors != end; errors += kCount, x += kCount) {
      ahead.after<1>();
      asm("" : "+r"(x));  // one pointer for all taps
      const Vec<E> error = load(errors);
      GRADOPS_UNROLL
      for (int t = 0; t < kTaps; ++t) sums[t] += load(x + slots[t]) * error;
    }
    if (rest == 0) continue;
    ahead.after<1>();
    const Vec<E> error = load(errors, rest);
    GRADOPS_UNROLL
    for (int t = 0; t < kTaps; ++t)
      sums[t] += (Vec<E>)((Ints<E>)load(x + slots[t]) & in_row) * error;
  }
  GRADOPS_UNROLL
  for (int t = 0; t < kTaps; ++t) {
    if (t < tap_slots.size) store(gradients + t * kCount, load(gradients + t * kCount) + sums[t]);
  }
}

template <class E>
void planar_grad(const PlanarPlan& plan, const WeightGradArrays& arrays, Index index,
                 std::byte* scratch) {
  using T = Sum<E>;
  constexpr Index kMany = 9, kFew = 4;
  const PlanarTask task(plan, index);
  const Tiling& tiling = plan.tiling;
  const Index taps = tiling.tap_slots.size;
  T* const sums = plan.sums.in<T>(scratch);
  zero(sums, task.channels.size() * taps * kLanes<T>);
  Rows rows{};
  const auto start_tile = [&](const Box& box) {
    rows = list_rows(tiling, box, tiling.phases[0], plan.tile.rows.in<Row>(scratch));
    return rows.rows.size * ceil_div(rows.width, kLanes<T>);
  };
  for_each_plane(plan, task, arrays.x.of<E>(task.problem), arrays.dy.of<E>(task.problem), scratch,
                 start_tile, [&](Index channel, const T* staged, const E* dy, PlanesAhead ahead) {
                   T* const own = sums + (channel - task.channels.begin) * taps * kLanes<T>;
                   for (Index first = 0; first < taps; first += kMany) {
                     const List<Index> slots =
                         tiling.tap_slots.slice({first, min(first + kMany, taps)});
                     (slots.size > kFew ? correlate_plane<kMany, E>
                                        : correlate_plane<kFew, E>)(rows, slots, staged, dy,
                                                                    own + first * kLanes<T>, ahead);
                   }
                 });
  const GradientSlice<E> dw{arrays.dw, plan.slices.count, task.problem, task.slice};
  const T* next = sums;
  for (Index channel = task.channels.begin; channel < task.channels.end; ++channel) {
    for (Index tap : tiling.tap_weights) {
      dw.write_one(channel * plan.weight_steps.output + tap * plan.weight_steps.tap,
                   sum_lanes(load(next)));
      next += kLanes<T>;
    }
  }
}

template <class E>
constexpr PlanarKernels kPlanarKernels = {pack_planar<E>, planar<E>, planar_grad<E>};

}  // namespace gradops::GRADOPS_ISA

namespace gradops {
GRADOPS_DEFINE_KERNELS(PlanarKernels, kPlanarKernels)
}  // namespace gradops
