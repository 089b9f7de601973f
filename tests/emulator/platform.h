// Stands in for xla_ffi/cuda/platform.h, so that a host compiler can build the kernels.
#pragma once

#include <cstring>

#include "emulator.h"
#include "native/halves.h"

#define GRADOPS_DEVICE inline
#define GRADOPS_UNROLL

namespace gradops::cuda {

using emulator::barrier;
using emulator::thread_index;

template <class T>
T shuffle_xor(T value, int bits) {
  std::uint64_t word = 0;
  std::memcpy(&word, &value, sizeof value);
  word = emulator::shuffle_xor(word, bits);
  std::memcpy(&value, &word, sizeof value);
  return value;
}

inline std::uint32_t multiply_high(std::uint32_t a, std::uint32_t b) {
  return std::uint64_t{a} * b >> 32;
}
inline std::uint64_t multiply_high(std::uint64_t a, std::uint64_t b) {
  return static_cast<unsigned __int128>(a) * b >> 64;
}

using testing::widen;
inline BFloat16 narrow(float value, BFloat16) { return testing::to_bfloat16(value); }
inline Float16 narrow(float value, Float16) { return testing::to_float16(value); }

template <class P>
P read_global(const P* from) {
  emulator::check_access(from, sizeof(P), alignof(P), false);
  P pack;
  std::memcpy(&pack, from, sizeof pack);
  return pack;
}

template <class P>
void write_global(P* to, const P& pack) {
  emulator::check_access(to, sizeof(P), alignof(P), true);
  std::memcpy(to, &pack, sizeof pack);
}

inline Index most_grid_blocks() { return emulator::settings().most_grid_blocks; }
inline Index largest_narrow_index() { return emulator::settings().largest_narrow_index; }

template <class Kernel>
void launch_grid(void*, const Kernel& kernel, Index first_block, Index blocks) {
  if constexpr (requires { typename Kernel::Shared; }) {
    using Shared = typename Kernel::Shared;
    emulator::run_grid(blocks, Kernel::kThreads, sizeof(Shared), [&](Index block, void* shared) {
      kernel(first_block + block, *static_cast<Shared*>(shared));
    });
  } else {
    emulator::run_grid(blocks, Kernel::kThreads, 0,
                       [&](Index block, void*) { kernel(first_block + block); });
  }
}

}  // namespace gradops::cuda
