// Moves a box of some planes of an array to channels-last scratch, and back.
#pragma once

#include "cpu/machine.h"
#include "cpu/tile_size.h"

namespace gradops {

struct PlanarBox {
  TransposeKernel transpose;
  Index bytes;    // of an element
  Extents sizes;  // of a plane
  Box box;
  Range planes;

  void read(const void* array, std::byte* staged) const {
    for_each_run([&](Index in_array, Index in_staged, Index count) {
      transpose(staged + in_staged, planes.size(), advance(array, in_array), volume(sizes),
                planes.size(), count);
    });
  }

  void write(void* array, const std::byte* staged) const {
    for_each_run([&](Index in_array, Index in_staged, Index count) {
      transpose(advance(array, in_array), volume(sizes), staged + in_staged, planes.size(), count,
                planes.size());
    });
  }

 private:
  // Calls visit(byte in the array, byte in scratch, pixels) for each contiguous part of the box.
  template <class Visit>
  void for_each_run(Visit visit) const {
    if (box.size() == 0) return;
    int inner = kWidth;
    Index count = box.axes[inner].size();
    while (inner > 0 && box.axes[inner].size() == sizes[inner]) count *= box.axes[--inner].size();
    for (Index run = 0; run * count < box.size(); ++run) {
      Index pixel = 0, rest = run, step = 1;
      for (int i = kWidth; i >= 0; step *= sizes[i--]) {
        pixel += step *
                 (box.axes[i].begin + (i < inner ? take_coordinate(rest, box.axes[i].size()) : 0));
      }
      visit((planes.begin * volume(sizes) + pixel) * bytes, run * count * planes.size() * bytes,
            count);
    }
  }
};

}  // namespace gradops
