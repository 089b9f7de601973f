// A line is one example's pack of channels in a 1-D layer. A thread moves a run of its cells at a
// time, in either layout.
#pragma once

#include "cuda/indexing.h"
#include "cuda/launch.h"
#include "cuda/pack.h"

namespace gradops::cuda {

// For windows of up to Taps taps. A pack holds channels, or with ChannelsFirst a channel's cells.
template <int Taps, int Run, int PackSize, bool ChannelsFirst>
struct Line {
  static constexpr int kTaps = Taps, kRun = Run, kPack = PackSize;
  static constexpr int kChannels = ChannelsFirst ? 1 : PackSize;
  static constexpr bool kChannelsFirst = ChannelsFirst;
  static_assert(!ChannelsFirst || Run % PackSize == 0);
};

// The lines of an array. Only the places within a line have 32 bits, so it can be of any size.
template <class E, class L>
struct Lines {
  static constexpr int P = L::kPack, V = L::kChannels;
  using Cell = Pack<float, V>;

  const E* data;
  Index problem_step, example_step, channels;
  int length;
  bool is_packed;  // with channels first; or else cells move one by one

  Lines(const Operand& array, Index channels, Index length)
      : data(static_cast<const E*>(array.data)),
        problem_step(array.problem_step),
        example_step(channels * length),
        channels(channels),
        length(int(length)),
        is_packed(length % P == 0 && are_aligned({data})) {}

  GRADOPS_DEVICE const E* first_line(Index problem, Index channel) const {
    return data + (problem * problem_step + channel * (L::kChannelsFirst ? length : 1));
  }

  // Cells that the line lacks are zero, and so may be those after the first `needed`. Unless N is
  // a run, `first` may lie inside a pack.
  template <int N>
  GRADOPS_DEVICE void read(Cell (&cells)[N], const E* line, Index example, int first,
                           int needed = N) const {
    const int end = larger(smaller(length, first + needed), 0);
    if constexpr (L::kChannelsFirst) {
      if (is_packed) return read_packs(cells, line + example * example_step, first, end);
    }
    const E* next = at(line, example, first);
    Raw<E, V> raw[N] = {};
    GRADOPS_UNROLL
    for (int i = 0; i < N; ++i, next = after(next)) {
      if (within(first + i, end)) raw[i] = read_raw<V>(next);
    }
    GRADOPS_UNROLL
    for (int i = 0; i < N; ++i) cells[i] = widened<E, V>(raw[i]);
  }

  GRADOPS_DEVICE void write(const Cell (&cells)[L::kRun], const E* line, Index example,
                            int first) const {
    E* next = const_cast<E*>(at(line, example, first));
    if constexpr (L::kChannelsFirst) {
      if (is_packed) return write_packs(cells, next, length - first);
    }
    GRADOPS_UNROLL
    for (int i = 0; i < L::kRun; ++i, next = after(next)) {
      if (i < length - first) store(next, cells[i]);
    }
  }

 private:
  GRADOPS_DEVICE const E* at(const E* line, Index example, int cell) const {
    return displaced(line, example * example_step + cell * (L::kChannelsFirst ? 1 : channels));
  }
  template <class T>
  GRADOPS_DEVICE T* after(T* cell) const {
    return L::kChannelsFirst ? cell + 1 : displaced(cell, channels);
  }

  template <int N>
  GRADOPS_DEVICE static void read_packs(Cell (&cells)[N], const E* line, int first, int end) {
    constexpr int kMostShift = N == L::kRun ? 0 : P - 1, kPacks = (N + kMostShift + P - 1) / P;
    const int shift = first & kMostShift;
    const E* const start = displaced(line, first - shift);
    Raw<E, P> raw[kPacks] = {};
    GRADOPS_UNROLL
    for (int i = 0; i < kPacks; ++i) {
      if (within(first - shift + i * P, end)) raw[i] = read_raw<P>(start + i * P);
    }
    float values[kPacks * P];
    GRADOPS_UNROLL
    for (int i = 0; i < kPacks * P; ++i) values[i] = widened<E, P>(raw[i / P])[i % P];
    // Registers have no addresses, so they are shifted by one power of two after another.
    GRADOPS_UNROLL
    for (int by = (kMostShift + 1) / 2; by > 0; by /= 2) {
      GRADOPS_UNROLL
      for (int i = 0; i < kPacks * P; ++i) {
        if (i < N + by - 1) values[i] = shift & by ? values[i + by] : values[i];
      }
    }
    GRADOPS_UNROLL
    for (int i = 0; i < N; ++i) cells[i][0] = values[i];
  }

  GRADOPS_DEVICE static void write_packs(const Cell (&cells)[L::kRun], E* to, int room) {
    GRADOPS_UNROLL
    for (int i = 0; i < L::kRun; i += P) {
      Pack<float, P> pack;
      GRADOPS_UNROLL
      for (int j = 0; j < P; ++j) pack[j] = cells[i + j][0];
      if (i < room) store(to + i, pack);
    }
  }
};

}  // namespace gradops::cuda
