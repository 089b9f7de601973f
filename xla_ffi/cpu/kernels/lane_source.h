// How the lane kernels read their source: through a pointer for each slot of a tile.
//
// Plane j of a slot has, in each lane, source channel j of that lane's group. For a depthwise layer
// that is a plain load from the pixel, and for narrow groups a load and a permutation. Where one
// vector of results needs more than one vector of sources, the planes are gathered into scratch.
#pragma once

#include "cpu/kernels/prefetch.h"
#include "cpu/kernels/stage.h"

namespace gradops::GRADOPS_ISA {

inline constexpr int kStripWidth = kRegisters == 32 ? 14 : 8;

// The planes of one vector of result channels.
template <class In, bool kPermutes>
struct Planes {
  const In* const* slots;
  Index offset, plane_step;
  Ints<In> lanes;  // of plane 0, if it permutes

  struct Reader {
    const In* const* slots;
    Index offset;
    Ints<In> lanes;
    GRADOPS_INLINE Vec<In> operator[](Index slot) const {
      const Vec<In> loaded = load(slots[slot] + offset);
      return kPermutes ? permute(loaded, lanes) : loaded;
    }
  };

  GRADOPS_INLINE Reader from(Index slot, const LaneRun& run) const {
    return {slots + slot + run.slot, offset + run.plane * plane_step,
            lanes + static_cast<LaneInt<In>>(run.plane)};
  }
};

template <class E>
class LaneSource {
  using T = Sum<E>;
  static constexpr Index kCount = kLanes<E>;

 public:
  LaneSource(const LanePlan& plan, const E* source, std::byte* scratch)
      : plan_(plan),
        source_(source),
        scratch_(scratch),
        channels_(plan.groups * plan.group_sources) {
    if (plan.access == LaneAccess::kGathered) {
      const Index slots = plan.tiling.slots;
      const T** const pointers = plan.pointers.in<const T*>(scratch);
      for (Index slot = 0; slot < slots + kStripWidth; ++slot) {
        pointers[slot] = plan.tile.staged.in<T>(scratch) + min(slot, slots - 1) * kCount;
      }
      return;
    }
    // Loads are whole vectors, which may run into the next pixel. The last pixels have no next, so
    // they are read from a copy, followed by the zeros that stand for padding.
    Index pixels = 1;
    for (const TiledAxis& axis : plan.tiling.axes) pixels *= axis.source_size;
    first_copied_ = max(0, pixels - ceil_div(kCount, channels_));
    const Index copied = (pixels - first_copied_) * channels_;
    E* const copy = plan.tile.staged.in<E>(scratch);
    convert(copy, source + first_copied_ * channels_, copied);
    zero(copy + copied, channels_ + kCount);
    zeros_ = copy + copied;
  }

  void start_tile(const Box& box) {
    const Tiling& tiling = plan_.tiling;
    copies_ = list_copies(tiling, box, plan_.tile.copies.in<Copy>(scratch_));
    if (plan_.access == LaneAccess::kGathered) {
      for (Index j = 0; j < plan_.group_sources; ++j) {
        zero_padding(copies_, tiling.slots, kCount, plane(j));
      }
      return;
    }
    const E** const pointers = plan_.pointers.in<const E*>(scratch_);
    const E *const source = source_, *const zeros = zeros_,
                   *const copy = plan_.tile.staged.in<E>(scratch_);
    const Index step = tiling.axes[kWidth].segment_step, channels = channels_,
                first_copied = first_copied_;
    Index slot = 0;
    for (const Copy run : copies_) {
      while (slot < run.slot) pointers[slot++] = zeros;
      for (Index i = 0, pixel = run.pixel; i < run.count; ++i, pixel += step) {
        pointers[slot++] = pixel < first_copied ? source + pixel * channels
                                                : copy + (pixel - first_copied) * channels;
      }
    }
    while (slot < tiling.slots + kStripWidth) pointers[slot++] = zeros;
  }

  // Calls visit.operator()<run length>(planes) for these result channels of the tile.
  template <class Visit>
  GRADOPS_INLINE void read(Range channels, Visit visit) const {
    const E* const* const pointers = plan_.pointers.in<const E*>(scratch_);
    if (plan_.access == LaneAccess::kDirect) {
      return with_run_length(Planes<E, false>{pointers, channels.begin, 0, {}}, visit);
    }
    Index group = channels.begin, within = take_coordinate(group, plan_.group_results);
    Index offsets[kCount] = {};
    for (Index lane = 0, offset = 0; lane < channels.size(); ++lane) {
      offsets[lane] = offset;
      if (++within == plan_.group_results) within = 0, offset += plan_.group_sources;
    }
    const Index first = group * plan_.group_sources;
    if (plan_.access == LaneAccess::kPermuted) {
      return visit.template operator()<kShortRun>(
          Planes<E, true>{pointers, first, 0, to_lanes(offsets)});
    }
    gather(source_ + first, offsets, offsets[channels.size() - 1] + plan_.group_sources);
    const Index plane_step = plan_.tiling.slots * kCount;
    with_run_length(Planes<T, false>{plan_.pointers.in<const T*>(scratch_), 0, plane_step, {}},
                    visit);
  }

 private:
  T* plane(Index j) const {
    return plan_.tile.staged.in<T>(scratch_) + j * plan_.tiling.slots * kCount;
  }

  static Ints<E> to_lanes(const Index* offsets) {
    Ints<E> lanes{};
    for (int lane = 0; lane < kCount; ++lane) lanes[lane] = static_cast<LaneInt<E>>(offsets[lane]);
    return lanes;
  }

  template <class P, class Visit>
  GRADOPS_INLINE void with_run_length(const P& planes, Visit visit) const {
    if (plan_.run_length == 7) return visit.template operator()<7>(planes);
    if (plan_.run_length == 5) return visit.template operator()<5>(planes);
    visit.template operator()<kShortRun>(planes);
  }

  // The lanes' groups start at `offsets`, and end within `span` channels.
  void gather(const E* source, const Index* offsets, Index span) const {
    const Index planes = plan_.group_sources, plane_step = plan_.tiling.slots * kCount;
    const Index step = plan_.tiling.axes[kWidth].segment_step;
    const auto for_each_slot = [&](auto copy_slot) {
      for (const Copy copy : copies_) {
        T* const to = plane(0) + copy.slot * kCount;
        for (Index i = 0; i < copy.count; ++i) {
          copy_slot(to + i * kCount, source + (copy.pixel + i * step) * channels_);
        }
      }
    };
    if (span > 2 * kCount) {
      return for_each_slot([=](T* to, const E* from) {
        for (Index j = 0; j < planes; ++j) {
          for (Index lane = 0; lane < kCount; ++lane) {
            to[j * plane_step + lane] = load_one(from + offsets[lane] + j);
          }
        }
      });
    }
    for_each_slot([=, first = to_lanes(offsets)](T* to, const E* from) {
      const Vec<E> low = load(from, span);
      const Vec<E> high = span > kCount ? load(from + kCount, span - kCount) : low;
      Ints<E> lanes = first;
      for (Index j = 0; j < planes; ++j, lanes += 1) {
        store(to + j * plane_step, lanes < kLanes<E> ? permute(low, lanes) : permute(high, lanes));
      }
    });
  }

  const LanePlan& plan_;
  const E* const source_;
  std::byte* const scratch_;
  const Index channels_;
  Index first_copied_ = 0;
  const E* zeros_ = nullptr;
  List<Copy> copies_;
};

// Calls visit(box, prefetcher) for each tile of a slice. The prefetcher fetches the following tile
// over the course of `work_per_position` for each position and vector.
template <class E, class Visit>
GRADOPS_INLINE void for_each_tile(const LanePlan& plan, Index slice, Range vectors, const E* source,
                                  const E* result, Index work_per_position, Visit visit) {
  const Tiling& tiling = plan.tiling;
  const Range results{vectors.begin * kLanes<E>, plan.panels.columns_of(vectors.end - 1).end};
  const Range sources{results.begin / plan.group_results * plan.group_sources,
                      ceil_div(results.end, plan.group_results) * plan.group_sources};
  const auto prefetcher_of = [&](const Box& box, Index work) {
    return Prefetcher({source, tiling, &TiledAxis::source_size, plan.groups * plan.group_sources,
                       source_box(tiling, box), sources},
                      {result, tiling, &TiledAxis::result_size, plan.panels.columns,
                       result_box(tiling, box), results},
                      work);
  };
  const Range tiles = plan.slices.tiles_of(slice);
  Box next = tile_box(tiling, tiles.begin);
  Prefetcher prefetcher = prefetcher_of(next, 0);
  for (Index tile = tiles.begin; tile < tiles.end; ++tile) {
    prefetcher.finish();
    const Box box = next;
    if (tile + 1 < tiles.end) {
      next = tile_box(tiling, tile + 1);
      prefetcher = prefetcher_of(next, box.size() * vectors.size() * work_per_position);
    }
    visit(box, prefetcher);
  }
}

}  // namespace gradops::GRADOPS_ISA
