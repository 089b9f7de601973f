// A max pool and its gradient, as operations of cuda/stencil_kernel.h. Winners are bytes.
#pragma once

#include <cmath>

#include "cuda/stencil_kernel.h"
#include "ops/pool/call.h"

namespace gradops::cuda {

// Works on whole words, so half types are compared two at a time and never widened.
template <class E, class S>
struct MaxStencil {
  static constexpr int V = S::kPack, kPerWord = 4 / sizeof(E), kWords = V / kPerWord;
  // A code times this is that code for each element of a word.
  static constexpr std::uint32_t kEach = kPerWord == 1 ? 1 : 0x10001;
  // Sources arrive plane by plane only where windows do not overlap, and ties need that order.
  static_assert(V % 4 == 0 && (S::kDepth == 1 || S::kHalo == 0));
  using Words = Pack<std::uint32_t, kWords>;

  Input<E, int> source;
  E* result;
  std::uint8_t* winners;
  int result_step;

  MaxStencil(const PoolCall& call)
      : source(call.source),
        result(static_cast<E*>(call.result.data)),
        winners(static_cast<std::uint8_t*>(call.winners.data)),
        result_step(int(call.result.problem_step)) {}

  struct Worker {
    using Pixel = Words;
    using Value = Words;
    struct Open {
      Words values, codes;
    };

    const StencilShape<S>& shape;
    const E* source;
    E* result;
    std::uint8_t* winners;
    bool has_winners;
    int first_depth_tap;

    GRADOPS_DEVICE Worker(const MaxStencil& pool, const StencilShape<S>& shape, const Walk& walk)
        : shape(shape),
          source(pool.source.of(walk.problem)),
          result(pool.result + walk.problem * pool.result_step),
          winners(pool.winners ? pool.winners + walk.problem * pool.result_step : nullptr),
          has_winners(pool.winners != nullptr),
          first_depth_tap(S::kDepth > 1 ? larger(-shape.source_plane(walk), 0) : 0) {}

    GRADOPS_DEVICE Pixel blank() const {
      return bits_as<Words>(narrowed<E, V>(broadcast<V>(-INFINITY)));
    }
    GRADOPS_DEVICE Pixel read(Place place) const {
      return bits_as<Words>(place.read<V>(source, bits_as<Raw<E, V>>(blank())));
    }
    GRADOPS_DEVICE Value prepare(const Pixel& pixel, int, int) const { return pixel; }

    // If nothing is greater than -inf, the first tap that is not padding wins.
    GRADOPS_DEVICE Open open(int row, int column) const {
      const int row_tap = larger(S::kSize - S::kStride - shape.source_row(row), 0);
      const int tap = larger(-shape.width.source_origin - column * S::kStride, 0);
      return {blank(), broadcast<kWords>(code(first_depth_tap, row_tap, tap))};
    }

    // The best of the row comes first, which the compiler then shares among the open rows.
    GRADOPS_DEVICE void add(Open& best, const Value* row, int column, int depth_tap,
                            int row_tap) const {
      Open in_row{row[S::source_column(column, 0)], {}};
      for_each_tap<S>(row, column, [&](const Value& values, int tap) {
        if (tap > 0) challenge(in_row, {values, broadcast<kWords>(code(0, 0, tap))});
      });
      in_row.codes += broadcast<kWords>(code(depth_tap, row_tap, 0));
      challenge(best, in_row);
    }

    GRADOPS_DEVICE void finish(const Open& best, Place place, int, int) const {
      Pack<std::uint32_t, V / 4> bytes;
      GRADOPS_UNROLL
      for (int i = 0; i < V / 4; ++i) {
        const std::uint32_t* const codes = &best.codes[i * 4 / kPerWord];
        if constexpr (kPerWord == 1) {
          bytes[i] = codes[0] + (codes[1] << 8) + (codes[2] << 16) + (codes[3] << 24);
        } else {
          bytes[i] = even_bytes(codes[0], codes[1]);
        }
      }
      place.write<V>(result, bits_as<Raw<E, V>>(best.values));
      place.real &= has_winners;
      place.write<V>(winners, bytes);
    }

   private:
    GRADOPS_DEVICE static std::uint32_t code(int depth_tap, int row_tap, int tap) {
      return std::uint32_t((depth_tap * S::kSize + row_tap) * S::kSize + tap) * kEach;
    }

    // Ties keep the earlier; a NaN always takes over.
    GRADOPS_DEVICE static void challenge(Open& best, const Open& later) {
      GRADOPS_UNROLL
      for (int i = 0; i < kWords; ++i)
        keep_greater<E>(best.values[i], best.codes[i], later.values[i], later.codes[i]);
    }
  };
};

template <class E, class S>
struct ScatterStencil {
  static constexpr int V = S::kPack, kCodeWords = V / 4;
  static_assert(V % 4 == 0);

  Input<E, int> source;
  Input<std::uint8_t, int> winners;
  E* result;
  int result_step;

  ScatterStencil(const PoolCall& call)
      : source(call.source),
        winners(Operand{call.winners.data, call.winners.problem_step}),
        result(static_cast<E*>(call.result.data)),
        result_step(int(call.result.problem_step)) {}

  struct Worker {
    using Open = Pack<float, V>;
    struct Pixel {
      Raw<E, V> gradients;
      Pack<std::uint32_t, kCodeWords> codes;
    };
    struct Value {
      Open gradients;
      Pack<std::uint32_t, kCodeWords> codes;
    };

    const E* source;
    const std::uint8_t* winners;
    E* result;
    // The code of this plane's first tap, in each byte.
    std::uint32_t first_codes;

    GRADOPS_DEVICE Worker(const ScatterStencil& pool, const StencilShape<S>& shape,
                          const Walk& walk)
        : source(pool.source.of(walk.problem)),
          winners(pool.winners.of(walk.problem)),
          result(pool.result + walk.problem * pool.result_step),
          first_codes(std::uint32_t(shape.depth_tap(walk)) * (S::kSize * S::kSize * 0x01010101u)) {}

    GRADOPS_DEVICE Pixel read(Place place) const {
      return {place.read<V>(source), place.read<V>(winners)};
    }
    GRADOPS_DEVICE Value prepare(const Pixel& pixel, int, int) const {
      Value value{widened<E, V>(pixel.gradients), pixel.codes};
      // Only 2x2 windows have two planes, whose codes differ in one bit.
      GRADOPS_UNROLL
      for (int i = 0; i < kCodeWords; ++i) value.codes[i] ^= S::kSize == 2 ? first_codes : 0;
      return value;
    }
    GRADOPS_DEVICE Open open(int, int) const { return {}; }
    GRADOPS_DEVICE void add(Open& sums, const Value* row, int column, int, int row_tap) const {
      for_each_tap<S>(row, column, [&](const Value& value, int tap) {
        const std::uint32_t own = std::uint32_t(row_tap * S::kSize + tap) * 0x01010101u;
        GRADOPS_UNROLL
        for (int i = 0; i < V; ++i) {
          if (((value.codes[i / 4] ^ own) & (0xffu << i % 4 * 8)) == 0)
            sums[i] += value.gradients[i];
        }
      });
    }
    GRADOPS_DEVICE void finish(const Open& sums, Place place, int, int) const {
      place.write<V>(result, narrowed<E, V>(sums));
    }
  };
};

}  // namespace gradops::cuda
