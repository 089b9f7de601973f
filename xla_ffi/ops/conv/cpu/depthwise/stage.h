// Stages a tile's source for the depthwise kernels: a cache line of result channels at a time, into
// a compact buffer for each vector.
//
// Each slot is staged in one or more permutations. Permutation j has, in each lane, source channel
// j of that lane's group. Unless the access is kPermuted there is only one, a plain copy.
#pragma once

#include "cpu/simd/prefetch.h"
#include "ops/conv/cpu/depthwise/plan.h"
#include "ops/conv/cpu/stage.h"

namespace gradops::GRADOPS_ISA {

// Taking less than a whole cache line from each pixel would move it between L2 and L1 again.
inline constexpr int kLineVectors = kCacheLine / kVectorBytes;

// Copies up to a line of channels of some pixels, each vector to a buffer of its own.
template <class E>
GRADOPS_INLINE void copy_line(Pixels<const E> source, PixelRun run, Index channels, Sum<E>* to,
                              Index vector_step) {
  if (source.image.plane > 1) {
    for (Index c = 0; c < channels; c += kLanes<E>, to += vector_step) {
      if (channels - c < kLanes<E>) zero(to, run.count * kLanes<E>);
      source.from(c).read(run, min(kLanes<E>, channels - c), to, kLanes<E>);
    }
    return;
  }
  const E* from = source.data + run.first * source.image.channels;
  const Index step = run.count > 1 ? run.step * source.image.channels : 0;
  if (channels == kLineVectors * kLanes<E>) {
#pragma GCC unroll 2
    for (Index i = 0; i < run.count; ++i, from += step, to += kLanes<E>) {
      GRADOPS_UNROLL
      for (int v = 0; v < kLineVectors; ++v)
        store(to + v * vector_step, load(from + v * kLanes<E>));
    }
    return;
  }
  for (Index c = 0; c < channels; c += kLanes<E>, to += vector_step) {
    for (Index i = 0; i < run.count; ++i)
      store(to + i * kLanes<E>, load(from + i * step + c, channels - c));
  }
}

// One staged slot. Where a group fills the vector, a permutation is one channel in every lane.
template <bool kBroadcasts, class T>
GRADOPS_INLINE Vec<T> read_slot(const T* slot) {
  return kBroadcasts ? broadcast<Vec<T>>(*slot) : load(slot);
}

// Reads the staged slots from `first` on.
template <bool kBroadcasts, class T>
GRADOPS_INLINE auto staged_slots(const T* first) {
  asm("" : "+r"(first));  // or the compiler shares loads between runs, and spills
  return [first](int slot) __attribute__((always_inline)) {
    return read_slot<kBroadcasts>(first + slot * kLanes<T>);
  };
}

template <class E>
class StagedSource {
  using T = Sum<E>;
  static constexpr Index kCount = kLanes<E>;

 public:
  StagedSource(const DepthwisePlan& plan, const E* source, std::byte* scratch)
      : plan_(plan),
        source_{source, plan.source},
        scratch_(scratch),
        staged_(plan.tile.staged.in<T>(scratch)) {}

  void start_tile(const Box& box) {
    copies_ = list_copies(plan_.tiling, box, plan_.tile.copies.in<Copy>(scratch_));
    for (Index v = 0; v < plan_.line_vectors; ++v) {
      for (Index j = 0; j < plan_.staged_permutations; ++j) {
        zero_padding(copies_, plan_.tiling.slots, kCount,
                     staged_ + v * plan_.vector_step + j * plan_.permutation_step);
      }
    }
  }

  // The permutations of the first vector of these result channels; the next are vector_step
  // further.
  [[gnu::noinline]] const T* stage(Range channels) const {
    const Index vector_step = plan_.vector_step;
    if (plan_.access != SourceAccess::kPermuted) {
      const Index count = channels.size(), padded = round_up(count, kCount);
      for_each_copy(channels, [&](auto source, PixelRun run, Index slot) {
        // Transposed pixels are padded with zeros already.
        copy_line(source, run, source_.image.plane > 1 ? padded : count, staged_ + slot * kCount,
                  vector_step);
      });
      return staged_;
    }
    for (Index v = 0; v * kCount < channels.size(); ++v) {
      const Index first = channels.begin + v * kCount;
      gather({first, min(first + kCount, channels.end)}, staged_ + v * vector_step);
    }
    return staged_;
  }

 private:
  // Calls visit(channels-last pixels, run of them, slot) for each copy of these source channels.
  template <class Visit>
  GRADOPS_INLINE void for_each_copy(Range channels, Visit visit) const {
    const Index step = plan_.tiling.axes[kWidth].segment_step;
    const Pixels<const E> source = source_.from(channels.begin);
    if (source.image.plane == 1) {
      for (const Copy copy : copies_)
        visit(source, PixelRun{copy.pixel, copy.count, step}, copy.slot);
      return;
    }
    // Copies that lie close together in a plane are transposed as one.
    T* const buffer = plan_.transposed.in<T>(scratch_);
    const Pixels<const T> transposed{buffer, {round_up(channels.size(), kCount), 1}};
    const auto transpose = [&](PixelRun run) {
      if (channels.size() % kCount != 0) zero(buffer, run.count * transposed.image.channels);
      source.read(run, channels.size(), buffer, transposed.image.channels);
    };
    const auto end_of = [&](const Copy& copy) { return copy.pixel + (copy.count - 1) * step + 1; };
    for (const Copy *copy = copies_.begin(), *end; copy != copies_.end(); copy = end) {
      Range joined{copy->pixel, end_of(*copy)};
      for (end = copy + 1; end != copies_.end(); ++end) {
        const Range more{min(joined.begin, end->pixel), max(joined.end, end_of(*end))};
        if (more.size() > min(plan_.transposed_pixels, joined.size() + 2 * end->count * step))
          break;
        joined = more;
      }
      if (end == copy + 1) {
        transpose({copy->pixel, copy->count, step});
        visit(transposed, PixelRun{0, copy->count}, copy->slot);
        continue;
      }
      transpose({joined.begin, joined.size()});
      for (; copy != end; ++copy)
        visit(transposed, PixelRun{copy->pixel - joined.begin, copy->count, step}, copy->slot);
    }
  }

  void gather(Range channels, T* permutations) const {
    Index group = channels.begin, within = take_coordinate(group, plan_.group_results);
    Index offsets[kCount] = {};
    for (Index lane = 0, offset = 0; lane < channels.size(); ++lane) {
      offsets[lane] = offset;
      if (++within == plan_.group_results) within = 0, offset += plan_.group_sources;
    }
    const Index first = group * plan_.group_sources;
    const Index span = offsets[channels.size() - 1] + plan_.group_sources;
    for_each_copy({first, first + span}, [&](auto source, PixelRun run, Index slot) {
      const Index pitch = source.image.channels;
      permute_pixels(source.data + run.first * pitch, run.count > 1 ? run.step * pitch : 0,
                     run.count, offsets, span, permutations + slot * kCount);
    });
  }

  // The lanes' groups start at `offsets`, and end within `span` channels.
  template <class In>
  void permute_pixels(const In* from, Index pitch, Index count, const Index* offsets, Index span,
                      T* to) const {
    Ints<E> first{};
    for (int lane = 0; lane < kCount; ++lane) first[lane] = static_cast<LaneInt<E>>(offsets[lane]);
    for (Index j = 0; j < plan_.permutations; ++j, first += 1, to += plan_.permutation_step) {
      if (span == kCount) {
#pragma GCC unroll 2
        for (Index i = 0; i < count; ++i)
          store(to + i * kCount, permute(load(from + i * pitch), first));
      } else if (span <= kCount * kCount) {
        for (Index i = 0; i < count; ++i) {
          Vec<E> permutation{};
          for (Index c = 0; c < span; c += kCount) {
            const Vec<E> part = permute(load(from + i * pitch + c, span - c), first);
            permutation = first >= static_cast<LaneInt<E>>(c) ? part : permutation;
          }
          store(to + i * kCount, permutation);
        }
      } else {
        for (Index i = 0; i < count; ++i) {
          for (Index lane = 0; lane < kCount; ++lane) {
            to[i * kCount + lane] = load_one(from + i * pitch + offsets[lane] + j);
          }
        }
      }
    }
  }

  const DepthwisePlan& plan_;
  const Pixels<const E> source_;
  std::byte* const scratch_;
  T* const staged_;
  List<Copy> copies_;
};

struct DepthwiseTask {
  Index problem, slice;
  Range tiles, vectors, channels;

  DepthwiseTask(const DepthwisePlan& plan, Index index) {
    vectors =
        piece(take_coordinate(index, plan.vector_blocks), plan.vector_block, plan.panels.count);
    channels = {vectors.begin * plan.panels.width, plan.panels.columns_of(vectors.end - 1).end};
    slice = take_coordinate(index, plan.slices.count);
    tiles = plan.slices.tiles_of(slice);
    problem = index;
  }
};

inline List<Rows> list_phase_rows(const DepthwisePlan& plan, const Box& box, std::byte* scratch) {
  Rows* const phases = plan.phase_rows.in<Rows>(scratch);
  Row* storage = plan.tile.rows.in<Row>(scratch);
  for (Index p = 0; p < plan.tiling.phases.size; ++p) {
    phases[p] = list_rows(plan.tiling, box, plan.tiling.phases[p], storage);
    storage += phases[p].rows.size;
  }
  return {phases, plan.tiling.phases.size};
}

// The addresses of a tile's source and result pixels. Overwrites the lists of copies and rows.
template <class E>
List<std::uintptr_t> list_addresses(const DepthwisePlan& plan, const Box& box, const E* source,
                                    const E* result, std::uintptr_t* storage, std::byte* scratch) {
  std::uintptr_t* out = storage;
  const auto add = [&](const E* array, Index channels, PixelRun run) {
    for (Index i = 0; i < run.count; ++i)
      *out++ = address_of(array, (run.first + i * run.step) * channels);
  };
  const TiledAxis& width = plan.tiling.axes[kWidth];
  for (const Copy& copy : list_copies(plan.tiling, box, plan.tile.copies.in<Copy>(scratch))) {
    add(source, plan.source.channels, {copy.pixel, copy.count, width.segment_step});
  }
  for (const Rows& phase : list_phase_rows(plan, box, scratch)) {
    for (const Row& row : phase.rows)
      add(result, plan.result.channels, {row.pixel, phase.width, width.result_step});
  }
  return {storage, out - storage};
}

// Calls start_tile(box) for each tile of a task, and then visit(first vector, channels, prefetcher)
// for each line of its channels. The prefetcher fetches the following line over the course of
// `work_per_position` for each position and vector.
template <class E, class Start, class Visit>
GRADOPS_INLINE void for_each_line(const DepthwisePlan& plan, const DepthwiseTask& task,
                                  const E* source, const E* result, Index work_per_position,
                                  std::byte* scratch, Start start_tile, Visit visit) {
  const auto addresses_of = [&](Index tile) {
    if (!plan.prefetches || tile == task.tiles.end) return List<std::uintptr_t>{};
    return list_addresses(plan, tile_box(plan.tiling, tile), source, result,
                          plan.addresses[tile % 2].in<std::uintptr_t>(scratch), scratch);
  };
  const Index line = plan.line_vectors * kLanes<E>;
  List<std::uintptr_t> next = addresses_of(task.tiles.begin);
  for (Index tile = task.tiles.begin; tile < task.tiles.end; ++tile) {
    const List<std::uintptr_t> own = next;
    next = addresses_of(tile + 1);
    const Box box = tile_box(plan.tiling, tile);
    start_tile(box);
    for (Index first = task.channels.begin; first < task.channels.end; first += line) {
      const Range channels{first, min(first + line, task.channels.end)};
      const bool last = channels.end == task.channels.end;
      // A line's last channel, since its first may share a cache line with the line before.
      const Index ahead = (last ? task.channels.begin : channels.end) + line - 1;
      ListPrefetcher prefetcher(
          last ? next : own, ahead * sizeof(E),
          box.size() * ceil_div(channels.size(), kLanes<E>) * work_per_position);
      visit(first / kLanes<E>, channels, prefetcher);
    }
  }
}

}  // namespace gradops::GRADOPS_ISA
