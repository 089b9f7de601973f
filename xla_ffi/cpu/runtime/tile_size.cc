#include "cpu/runtime/tile_size.h"

namespace gradops {
namespace {

// Starting a row costs about as much as this many more positions in it.
constexpr double kRowOverhead = 3;

// About an eighth smaller, in whole units while it can be, and cutting `positions` evenly.
Index next_smaller(Index tile, Index positions, Index unit) {
  if (tile <= unit) unit = 1;
  const Index units = ceil_div(tile, unit);
  return even_piece(ceil_div(positions, unit), units - ceil_div(units, 8)) * unit;
}

}  // namespace

Extents choose_tile(const Extents& positions, const Extents& halo, Index width_unit,
                    const std::function<bool(const Extents&)>& fits) {
  Extents tile = positions;
  while (volume(tile) > 1 && !fits(tile)) {
    int best = -1;
    double least_cost = 0;
    for (int i = 0; i < kAxes; ++i) {
      if (tile[i] == 1) continue;
      double cost = static_cast<double>(halo[i]);
      if (i == kWidth) cost += tile[i] > width_unit ? kRowOverhead : kRowOverhead * width_unit;
      cost /= static_cast<double>(tile[i]);
      if (best < 0 || cost < least_cost) best = i, least_cost = cost;
    }
    tile[best] = next_smaller(tile[best], positions[best], best == kWidth ? width_unit : 1);
  }
  return tile;
}

}  // namespace gradops
