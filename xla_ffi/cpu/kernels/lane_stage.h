// Stages one vector of result channels for the lane kernels.
#pragma once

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
