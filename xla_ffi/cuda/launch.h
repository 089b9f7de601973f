// Launches kernels, and picks the index type and the pack that suit a call.
//
// A kernel is a struct of its arguments with kThreads and a device operator()(block), which also
// takes the struct's Shared if it has one.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "common/window.h"
#include "cuda/device.h"
#include GRADOPS_CUDA_PLATFORM

namespace gradops::cuda {

template <class Kernel>
void launch(const Device& device, const Kernel& kernel, Index blocks) {
  static_assert(sizeof kernel <= 4000, "kernel arguments are limited to 4 KB");
  for (Index first = 0; first < blocks; first += most_grid_blocks()) {
    launch_grid(device.stream, kernel, first, min(blocks - first, most_grid_blocks()));
  }
}

template <class I, class Work>
struct EachItem {
  static constexpr int kThreads = 256;
  using HoldsDoubles = std::bool_constant<kHoldsDoubles<Work>>;
  Work work;
  I count;
  GRADOPS_DEVICE void operator()(Index block) const {
    const I item = static_cast<I>(block) * kThreads + thread_index();
    if (item < count) work(item);
  }
};

// Calls work(item) on a thread of its own for each item.
template <class I, class Work>
void launch_each(const Device& device, const Work& work, Index count) {
  using Kernel = EachItem<I, Work>;
  launch(device, Kernel{work, static_cast<I>(count)}, ceil_div(count, Kernel::kThreads));
}

template <class Visit>
void with_element(Element element, Visit visit) {
  switch (element) {
    case Element::kFloat32:
      return visit.template operator()<float>();
    case Element::kFloat64:
      return visit.template operator()<double>();
    case Element::kBFloat16:
      return visit.template operator()<BFloat16>();
    case Element::kFloat16:
      return visit.template operator()<Float16>();
  }
}

// Copies need only the size of their elements.
template <class Visit>
void with_element_bits(Element element, Visit visit) {
  if (element_bytes(element) == 8) return visit.template operator()<std::uint64_t>();
  if (element_bytes(element) == 4) return visit.template operator()<std::uint32_t>();
  visit.template operator()<std::uint16_t>();
}

inline bool are_aligned(std::initializer_list<const void*> arrays) {
  std::uintptr_t bits = 0;
  for (const void* array : arrays) bits |= reinterpret_cast<std::uintptr_t>(array);
  return bits % 16 == 0;
}

// What a call's indexing has to cope with.
struct Demands {
  double largest;                             // of all offsets, positions and item counts
  std::initializer_list<Index> runs;          // lengths that a pack must divide
  std::initializer_list<const void*> arrays;  // that it must be aligned in
};

// Bounds the positions that a kernel computes along the window's axes, overhang included.
inline double window_reach(const Window& window) {
  double reach = 0;
  for (const Axis& axis : window.axes) {
    const double along = 1.0 * axis.input + (axis.output + 1.0) * axis.stride + axis.extent() +
                         max(axis.low, -axis.low) + max(axis.high, -axis.high);
    reach = std::max(reach, 16 * along);
  }
  return reach;
}

// Calls visit.operator()<index type, elements in a pack>(). Packs are 16 bytes where they can be,
// and indices are 32 bits wide, which a GPU is several times faster at.
template <class E, int kMostElements = 16, class Visit>
void with_index_and_pack(const Demands& demands, Visit visit) {
  constexpr int kPack = min(16 / sizeof(E), kMostElements);
  if (demands.largest >= largest_narrow_index()) return visit.template operator()<Index, 1>();
  bool packs = true;
  for (Index run : demands.runs) packs &= run % kPack == 0;
  packs &= are_aligned(demands.arrays);
  if (packs) return visit.template operator()<std::int32_t, kPack>();
  visit.template operator()<std::int32_t, 1>();
}

}  // namespace gradops::cuda
