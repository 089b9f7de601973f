// The tiled matrix product behind every dense pass. The operands are never laid out as matrices:
// a pass says where each of their elements lies.
#pragma once

#include "cuda/indexing.h"
#include "cuda/pack.h"
#include "ops/conv/cuda/plan.h"

namespace gradops::cuda {

inline constexpr int kGemmThreads = 256;
// A thread makes two squares of this side, half a tile apart, so that shared reads never conflict.
inline constexpr int kSquare = 4;

// Carries kTileDepth terms of kLines rows or columns from global memory, through registers, to
// shared memory. Packs run along the terms or along the lines, as the array does.
template <class E, int V, int kLines, bool kAlongTerms>
class TileLoader {
  static constexpr int kPacks = kLines * kTileDepth / V;
  static constexpr int kEach = (kPacks + kGemmThreads - 1) / kGemmThreads;
  static constexpr int kPacksInRun = (kAlongTerms ? kTileDepth : kLines) / V;

 public:
  using Tile = Pack<Sum<E>, kSquare>[kTileDepth][kLines / kSquare + 1];

  // element(line, term) gives a pack, of zeros beyond the matrix.
  template <class Element>
  GRADOPS_DEVICE void fetch(Element element) {
    for_each_pack([&](int i, int line, int term) { held_[i] = element(line, term); });
  }

  GRADOPS_DEVICE void put(Tile& tile) {
    for_each_pack([&](int i, int line, int term) {
      GRADOPS_UNROLL
      for (int v = 0; v < V; ++v) {
        const int own_line = kAlongTerms ? line : line + v;
        tile[kAlongTerms ? term + v : term][own_line / kSquare][own_line % kSquare] =
            convert<Sum<E>>(held_[i][v]);
      }
    });
  }

 private:
  template <class Visit>
  GRADOPS_DEVICE void for_each_pack(Visit visit) {
    // The places of many single elements would not fit in registers, so they are found anew.
    const unsigned thread = V == 1 ? opaque(thread_index()) : thread_index();
    GRADOPS_UNROLL
    for (int i = 0; i < kEach; ++i) {
      if (kPacks < kGemmThreads && thread >= kPacks) return;
      const int along = thread % kPacksInRun * V;
      const int across = thread / kPacksInRun + i * (kGemmThreads / kPacksInRun);
      kAlongTerms ? visit(i, across, along) : visit(i, along, across);
    }
  }

  Pack<E, V> held_[kEach];
};

// A Pass has the constants kLeftAlongTerms and kRightAlongTerms, and makes for each block a tile
// with: `terms`, left(row, term), right(column, term) and put(row, column, sums). Rows and columns
// count from the tile's corner.
template <class E, class I, int V, class Pass>
struct Multiply {
  using T = Sum<E>;
  using Left = TileLoader<E, V, kTileRows, Pass::kLeftAlongTerms>;
  using Right = TileLoader<E, V, kTileColumns, Pass::kRightAlongTerms>;
  static constexpr int kThreads = kGemmThreads;
  using HoldsDoubles = std::is_same<E, double>;
  struct Shared {
    typename Left::Tile left;
    typename Right::Tile right;
  };

  Pass pass;

  GRADOPS_DEVICE void operator()(Index block, Shared& shared) const {
    constexpr int kSquaresAcross = kTileColumns / kSquare, kSquaresDown = kThreads / kSquaresAcross;
    const int across = thread_index() % kSquaresAcross, down = thread_index() / kSquaresAcross;
    const auto tile = pass.tile(static_cast<I>(block));
    Left left;
    Right right;
    const auto fetch = [&](I first) {
      left.fetch([&](int row, int term) { return tile.left(row, first + term); });
      right.fetch([&](int column, int term) { return tile.right(column, first + term); });
    };

    Pack<T, kSquare> sums[2][kSquare] = {};
    fetch(0);
    for (I first = 0; first < tile.terms; first += kTileDepth) {
      left.put(shared.left);
      right.put(shared.right);
      barrier();
      // The next terms travel while these are multiplied.
      if (first + kTileDepth < tile.terms) fetch(first + kTileDepth);
      GRADOPS_UNROLL
      for (int term = 0; term < kTileDepth; ++term) {
        const Pack<T, kSquare> columns = shared.right[term][across];
        GRADOPS_UNROLL
        for (int half = 0; half < 2; ++half) {
          const Pack<T, kSquare> rows = shared.left[term][half * kSquaresDown + down];
          GRADOPS_UNROLL
          for (int r = 0; r < kSquare; ++r)
            add_product(sums[half][r], broadcast<kSquare>(rows[r]), columns);
        }
      }
      barrier();
    }

    constexpr int kStored = V < kSquare ? V : kSquare;
    GRADOPS_UNROLL
    for (int r = 0; r < 2 * kSquare; ++r) {
      const int row = (r / kSquare * kSquaresDown + down) * kSquare + r % kSquare;
      GRADOPS_UNROLL
      for (int c = 0; c < kSquare; c += kStored) {
        Pack<T, kStored> part;
        GRADOPS_UNROLL
        for (int i = 0; i < kStored; ++i) part[i] = sums[r / kSquare][r % kSquare][c + i];
        tile.put(row, across * kSquare + c, part);
      }
    }
  }
};

}  // namespace gradops::cuda
