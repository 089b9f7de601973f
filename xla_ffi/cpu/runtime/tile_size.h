// The one search by which every planner picks its tile.
#pragma once

#include <array>
#include <functional>

#include "common/lists.h"
#include "common/window.h"

namespace gradops {

using Extents = std::array<Index, kAxes>;

inline Index volume(const Extents& e) { return e[0] * e[1] * e[2] * e[3]; }

// Shrinks a tile from `positions` until it fits, or is a single position. `halo` is how many
// positions' worth of extra input a tile needs along each axis: the cuts go where they add the
// least. A tile narrower than the whole is a multiple of `width_unit` wide while it can be.
Extents choose_tile(const Extents& positions, const Extents& halo, Index width_unit,
                    const std::function<bool(const Extents&)>& fits);

}  // namespace gradops
