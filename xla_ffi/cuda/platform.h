// All that the kernels use of CUDA. The tests' emulator replaces this file, and nothing else.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "cuda/device.h"

#define GRADOPS_DEVICE __device__ __forceinline__
#define GRADOPS_UNROLL _Pragma("unroll")
#define GRADOPS_NO_UNROLL _Pragma("unroll 1")

namespace gradops::cuda {

GRADOPS_DEVICE int thread_index() { return threadIdx.x; }
GRADOPS_DEVICE void barrier() { __syncthreads(); }

// The value of the lane whose number differs from this one's in `bits`. The whole warp must call
// it.
template <class T>
GRADOPS_DEVICE T shuffle_xor(T value, int bits) {
  return __shfl_xor_sync(0xffffffff, value, bits);
}

GRADOPS_DEVICE std::uint32_t multiply_high(std::uint32_t a, std::uint32_t b) {
  return __umulhi(a, b);
}
GRADOPS_DEVICE std::uint64_t multiply_high(std::uint64_t a, std::uint64_t b) {
  return __umul64hi(a, b);
}

template <class To, class From>
GRADOPS_DEVICE To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

GRADOPS_DEVICE float widen(BFloat16 half) { return __uint_as_float(std::uint32_t(half) << 16); }
GRADOPS_DEVICE float widen(Float16 half) {
  return __half2float(__ushort_as_half(std::uint16_t(half)));
}
GRADOPS_DEVICE BFloat16 narrow(float value, BFloat16) {
  return bits_as<BFloat16>(__float2bfloat16_rn(value));
}
GRADOPS_DEVICE Float16 narrow(float value, Float16) {
  return Float16(__half_as_ushort(__float2half_rn(value)));
}

// Two halves in a word, the first in its low bits.
GRADOPS_DEVICE void widen_pair(std::uint32_t word, float* to, BFloat16) {
  to[0] = __uint_as_float(word << 16), to[1] = __uint_as_float(word & 0xffff0000);
}
GRADOPS_DEVICE void widen_pair(std::uint32_t word, float* to, Float16) {
  const float2 pair = __half22float2(bits_as<__half2>(word));
  to[0] = pair.x, to[1] = pair.y;
}
GRADOPS_DEVICE std::uint32_t narrow_pair(const float* from, BFloat16) {
  return bits_as<std::uint32_t>(__floats2bfloat162_rn(from[0], from[1]));
}
GRADOPS_DEVICE std::uint32_t narrow_pair(const float* from, Float16) {
  return bits_as<std::uint32_t>(__floats2half2_rn(from[0], from[1]));
}

// For each element E of a word: where `value` is greater than `best` or is NaN, it replaces that,
// and its code replaces the best one's.
template <class E>
GRADOPS_DEVICE void keep_greater(std::uint32_t& best, std::uint32_t& best_code, std::uint32_t value,
                                 std::uint32_t code) {
  [[maybe_unused]] std::uint32_t greater, nan;
  if constexpr (std::is_same_v<E, float>) {
    // As one piece, or the compiler finds all the predicates first and runs out of them.
    asm("{.reg .pred p; setp.gt.f32 p, %2, %0; setp.nan.or.f32 p, %2, %2, p;"
        " selp.b32 %0, %2, %0, p; selp.b32 %1, %3, %1, p;}"
        : "+r"(best), "+r"(best_code)
        : "r"(value), "r"(code));
  } else if constexpr (std::is_same_v<E, Float16>) {
    asm("set.gt.u32.f16x2 %0, %1, %2;" : "=r"(greater) : "r"(value), "r"(best));
    asm("set.nan.u32.f16x2 %0, %1, %1;" : "=r"(nan) : "r"(value));
  } else {
#if __CUDA_ARCH__ >= 900
    asm("set.gt.u32.bf16x2 %0, %1, %2;" : "=r"(greater) : "r"(value), "r"(best));
    asm("set.nan.u32.bf16x2 %0, %1, %1;" : "=r"(nan) : "r"(value));
#else
    float x[2], y[2];
    widen_pair(value, x, E{}), widen_pair(best, y, E{});
    greater = (x[0] > y[0] ? 0xffff : 0) | (x[1] > y[1] ? 0xffff0000 : 0);
    nan = (x[0] != x[0] ? 0xffff : 0) | (x[1] != x[1] ? 0xffff0000 : 0);
#endif
  }
  if constexpr (!std::is_same_v<E, float>) {
    const std::uint32_t wins = greater | nan;
    best = (value & wins) | (best & ~wins), best_code = (code & wins) | (best_code & ~wins);
  }
}

// A pointer's sum that the compiler takes as it stands. Given plain sums, it works out each address
// of a row afresh, in up to seven instructions. The result may lie outside the array.
template <class T>
GRADOPS_DEVICE T* displaced(T* pointer, Index count) {
  T* moved;
  asm("add.s64 %0, %1, %2;" : "=l"(moved) : "l"(pointer), "l"(count * Index{sizeof(T)}));
  __builtin_assume(__isGlobal(moved));
  return moved;
}

// The same value, but the compiler cannot see where it came from. So it neither works the value out
// again in a loop, nor moves what depends on it out of one.
GRADOPS_DEVICE float opaque(float value) {
  asm volatile("" : "+f"(value));
  return value;
}
GRADOPS_DEVICE int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Bytes 0 and 2 of `low`, then those of `high`.
GRADOPS_DEVICE std::uint32_t even_bytes(std::uint32_t low, std::uint32_t high) {
  return __byte_perm(low, high, 0x6420);
}

// Every access to global memory, aligned as P is. No kernel reads what it writes.
template <class P>
GRADOPS_DEVICE P read_global(const P* from) {
  // Through plain words, which the compiler keeps as one access however the pack is used.
  using Word = std::conditional_t<
      alignof(P) == 16, uint4,
      std::conditional_t<
          alignof(P) == 8, uint2,
          std::conditional_t<alignof(P) == 4, std::uint32_t,
                             std::conditional_t<alignof(P) == 2, std::uint16_t, std::uint8_t>>>>;
  Word words[sizeof(P) / sizeof(Word)];
  GRADOPS_UNROLL
  for (int i = 0; i < int(sizeof(P) / sizeof(Word)); ++i)
    words[i] = __ldg(reinterpret_cast<const Word*>(from) + i);
  P pack;
  memcpy(&pack, words, sizeof pack);
  return pack;
}

template <class P>
GRADOPS_DEVICE void write_global(P* to, const P& pack) {
  *to = pack;
}

inline Index most_grid_blocks() { return 0x7fffffff; }
// Enough to fill the largest GPUs twice over. Beyond that, a thread had better do more.
inline Index wanted_threads() { return 1 << 19; }
// Leaves room for the threads of a last, partial block or tile.
inline Index largest_narrow_index() { return 0x7fff0000; }

// Room for 512 threads on a multiprocessor leaves each 128 registers. A kernel of doubles may have
// all that it wants, rather than spill.
template <class Kernel>
inline constexpr int kResidentBlocks = kHoldsDoubles<Kernel> ? 1 : 512 / Kernel::kThreads;

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, kResidentBlocks<Kernel>)
    kernel_entry(const __grid_constant__ Kernel kernel, Index first_block) {
  if constexpr (requires { typename Kernel::Shared; }) {
    __shared__ typename Kernel::Shared shared;
    kernel(first_block + blockIdx.x, shared);
  } else {
    kernel(first_block + blockIdx.x);
  }
}

// Why a device cannot run a kernel; empty if it can. Makes it the thread's current device.
template <class Kernel>
std::string obstacle_to(int device) {
  cudaFuncAttributes attributes;
  cudaError_t status = cudaSetDevice(device);
  if (status == cudaSuccess)
    status =
        cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(&kernel_entry<Kernel>));
  if (status == cudaSuccess) return {};
  std::string obstacle = std::string(cudaGetErrorString(status)) + "; they were built with CUDA " +
                         std::to_string(CUDART_VERSION / 1000) + "." +
                         std::to_string(CUDART_VERSION % 1000 / 10) + " for";
  for (int architecture : {__CUDA_ARCH_LIST__})
    obstacle += " sm_" + std::to_string(architecture / 10);
  return obstacle;
}

[[gnu::noinline]] inline void check_launch(cudaError_t status) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("a kernel failed to launch: ") + cudaGetErrorString(status));
}

template <class Kernel>
void launch_grid(void* stream, const Kernel& kernel, Index first_block, Index blocks) {
  void* arguments[] = {const_cast<Kernel*>(&kernel), &first_block};
  check_launch(cudaLaunchKernel(reinterpret_cast<const void*>(&kernel_entry<Kernel>),
                                dim3(static_cast<unsigned>(blocks)), dim3(Kernel::kThreads),
                                arguments, 0, static_cast<cudaStream_t>(stream)));
}

}  // namespace gradops::cuda
