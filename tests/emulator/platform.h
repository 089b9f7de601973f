// Stands in for xla_ffi/cuda/platform.h, so that a host compiler can build the kernels.
#pragma once

#include <bit>
#include <cstring>

#include "emulator.h"
#include "native/halves.h"

#define GRADOPS_DEVICE inline
#define GRADOPS_UNROLL
#define GRADOPS_NO_UNROLL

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

template <class To, class From>
To bits_as(const From& from) {
  return std::bit_cast<To>(from);
}

template <class E>
void widen_pair(std::uint32_t word, float* to, E) {
  to[0] = widen(E(word & 0xffff)), to[1] = widen(E(word >> 16));
}
template <class E>
std::uint32_t narrow_pair(const float* from, E) {
  return std::uint32_t(narrow(from[0], E{})) | std::uint32_t(narrow(from[1], E{})) << 16;
}

template <class E>
void keep_greater(std::uint32_t& best, std::uint32_t& best_code, std::uint32_t value,
                  std::uint32_t code) {
  const auto beats = [](float a, float b) { return a > b || a != a; };
  std::uint32_t wins;
  if constexpr (std::is_same_v<E, float>) {
    wins = beats(bits_as<float>(value), bits_as<float>(best)) ? 0xffffffff : 0;
  } else {
    float x[2], y[2];
    widen_pair(value, x, E{}), widen_pair(best, y, E{});
    wins = (beats(x[0], y[0]) ? 0xffff : 0) | (beats(x[1], y[1]) ? 0xffff0000 : 0);
  }
  best = (value & wins) | (best & ~wins), best_code = (code & wins) | (best_code & ~wins);
}

template <class T>
T* displaced(T* pointer, Index count) {
  return reinterpret_cast<T*>(reinterpret_cast<std::uintptr_t>(pointer) +
                              std::uintptr_t(count) * sizeof(T));
}

inline float opaque(float value) { return value; }
inline int opaque(int value) { return value; }

inline std::uint32_t even_bytes(std::uint32_t low, std::uint32_t high) {
  const auto squeeze = [](std::uint32_t word) { return (word & 0xff) | (word >> 8 & 0xff00); };
  return squeeze(low) | squeeze(high) << 16;
}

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
inline Index wanted_threads() { return emulator::settings().wanted_threads; }
inline Index largest_narrow_index() { return emulator::settings().largest_narrow_index; }

template <class Kernel>
std::string obstacle_to(int) {
  return {};
}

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
