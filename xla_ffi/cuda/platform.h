// All that the kernels use of CUDA. The tests' emulator replaces this file, and nothing else.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "common/element.h"

#define GRADOPS_DEVICE __device__ __forceinline__
#define GRADOPS_UNROLL _Pragma("unroll")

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

GRADOPS_DEVICE float widen(BFloat16 half) { return __uint_as_float(std::uint32_t(half) << 16); }
GRADOPS_DEVICE float widen(Float16 half) {
  return __half2float(__ushort_as_half(std::uint16_t(half)));
}
GRADOPS_DEVICE BFloat16 narrow(float value, BFloat16) {
  return BFloat16(__bfloat16_as_ushort(__float2bfloat16_rn(value)));
}
GRADOPS_DEVICE Float16 narrow(float value, Float16) {
  return Float16(__half_as_ushort(__float2half_rn(value)));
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
// Leaves room for the threads of a last, partial block or tile.
inline Index largest_narrow_index() { return 0x7fff0000; }

// Asking for just one resident block keeps ptxas from spilling to make room for more.
template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, 1)
    kernel_entry(const __grid_constant__ Kernel kernel, Index first_block) {
  if constexpr (requires { typename Kernel::Shared; }) {
    __shared__ typename Kernel::Shared shared;
    kernel(first_block + blockIdx.x, shared);
  } else {
    kernel(first_block + blockIdx.x);
  }
}

template <class Kernel>
void launch_grid(void* stream, const Kernel& kernel, Index first_block, Index blocks) {
  void* arguments[] = {const_cast<Kernel*>(&kernel), &first_block};
  const cudaError_t status =
      cudaLaunchKernel(kernel_entry<Kernel>, dim3(static_cast<unsigned>(blocks)),
                       dim3(Kernel::kThreads), arguments, 0, static_cast<cudaStream_t>(stream));
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("a kernel failed to launch: ") +
                             cudaGetErrorString(status));
  }
}

}  // namespace gradops::cuda
