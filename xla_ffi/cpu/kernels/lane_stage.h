// Stages one vector of result channels for the lane kernels.
#pragma once

#include "cpu/kernels/prefetch.h"
#include "cpu/kernels/stage.h"

namespace gradops::GRADOPS_ISA {

// Plane j of a slot gets, in each lane, source channel j of that lane's group. Padding slots are
// left as they are.
template <class E>
void stage_lanes(const LanePlan& plan, List<Copy> copies, const E* source, Range channels,
                 Sum<E>* staged) {
  constexpr Index kCount = kLanes<E>;
  const Index planes = plan.group_sources, source_channels = plan.groups * planes;
  const Index step = plan.tiling.axes[kWidth].segment_step, plane = plan.tiling.slots * kCount;
  const auto for_each_slot = [&](auto copy_slot) {
    for (const Copy& copy : copies) {
      for (Index i = 0; i < copy.count; ++i) {
        copy_slot(staged + (copy.slot + i) * kCount,
                  source + (copy.pixel + i * step) * source_channels);
      }
    }
  };

  if (planes == 1 && plan.group_results == 1) {
    source += channels.begin;
    const Index count = channels.size();
    return for_each_slot([count](Sum<E>* to, const E* from) { store(to, load(from, count)); });
  }

  Index group = channels.begin, within = take_coordinate(group, plan.group_results);
  source += group * planes;
  Index offsets[kCount] = {}, span = 0;
  for (Index lane = 0, offset = 0; lane < channels.size(); ++lane) {
    offsets[lane] = offset;
    span = offset + planes;
    if (++within == plan.group_results) within = 0, offset += planes;
  }
  if (span > 2 * kCount) {
    return for_each_slot([&](Sum<E>* to, const E* from) {
      for (Index j = 0; j < planes; ++j) {
        for (Index lane = 0; lane < kCount; ++lane) {
          to[j * plane + lane] = load_one(from + offsets[lane] + j);
        }
      }
    });
  }
  Ints<E> first{};
  for (int lane = 0; lane < kCount; ++lane) first[lane] = static_cast<LaneInt<E>>(offsets[lane]);
  for_each_slot([=](Sum<E>* to, const E* from) {
    const Vec<E> low = load(from, span);
    Ints<E> index = first;
    if (span <= kCount) {
      for (Index j = 0; j < planes; ++j, index += 1) store(to + j * plane, permute(low, index));
      return;
    }
    const Vec<E> high = load(from + kCount, span - kCount);
    for (Index j = 0; j < planes; ++j, index += 1) {
      store(to + j * plane, index < kLanes<E> ? permute(low, index) : permute(high, index));
    }
  });
}

// Lists a tile's copies and zeroes its padding, which then serves every vector.
template <class T>
List<Copy> prepare_lanes(const LanePlan& plan, const Box& box, std::byte* scratch) {
  const Index slots = plan.tiling.slots;
  const List<Copy> copies = list_copies(plan.tiling, box, plan.tile.copies.in<Copy>(scratch));
  T* const staged = plan.tile.staged.in<T>(scratch);
  for (Index j = 0; j < plan.group_sources; ++j) {
    zero_padding(copies, slots, kLanes<T>, staged + j * slots * kLanes<T>);
  }
  return copies;
}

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

// Calls visit with the plan's run length as a compile-time constant.
template <class Visit>
GRADOPS_INLINE void with_run_length(const LanePlan& plan, Visit visit) {
  switch (plan.run_length) {
    case 2:
      return visit.template operator()<2>();
    case 3:
      return visit.template operator()<3>();
    case 5:
      return visit.template operator()<5>();
    default:
      return visit.template operator()<7>();
  }
}

}  // namespace gradops::GRADOPS_ISA
