// Neighbouring elements that move as one, and the arrays that they move between.
#pragma once

#include "common/window.h"
#include "cuda/device.h"
#include GRADOPS_CUDA_PLATFORM

namespace gradops::cuda {

template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T at[N];
  GRADOPS_DEVICE T& operator[](int i) { return at[i]; }
  GRADOPS_DEVICE const T& operator[](int i) const { return at[i]; }
};

template <class To, class From>
GRADOPS_DEVICE To convert(From value) {
  if constexpr (std::is_enum_v<From>) {
    return widen(value);
  } else if constexpr (std::is_enum_v<To>) {
    return narrow(value, To{});
  } else {
    return static_cast<To>(value);
  }
}

template <class To, class From, int N>
GRADOPS_DEVICE Pack<To, N> convert(const Pack<From, N>& pack) {
  Pack<To, N> result;
  GRADOPS_UNROLL
  for (int i = 0; i < N; ++i) result[i] = convert<To>(pack[i]);
  return result;
}

template <int N, class T>
GRADOPS_DEVICE Pack<T, N> broadcast(T value) {
  Pack<T, N> result;
  GRADOPS_UNROLL
  for (int i = 0; i < N; ++i) result[i] = value;
  return result;
}

template <class T, int N>
GRADOPS_DEVICE void operator+=(Pack<T, N>& sum, const Pack<T, N>& more) {
  GRADOPS_UNROLL
  for (int i = 0; i < N; ++i) sum[i] += more[i];
}

template <class T, int N>
GRADOPS_DEVICE void add_product(Pack<T, N>& sum, const Pack<T, N>& a, const Pack<T, N>& b) {
  GRADOPS_UNROLL
  for (int i = 0; i < N; ++i) sum[i] += a[i] * b[i];
}

template <int N, class E>
GRADOPS_DEVICE Pack<E, N> read(const E* from) {
  return read_global(reinterpret_cast<const Pack<E, N>*>(from));
}

template <class E, int N>
GRADOPS_DEVICE void write(E* to, const Pack<E, N>& pack) {
  write_global(reinterpret_cast<Pack<E, N>*>(to), pack);
}

// N elements as memory has them. Halves and bytes stay in words, or each would take a register.
template <class E, int N>
inline constexpr bool kPaired = std::is_enum_v<E> && N % 2 == 0;
template <class E, int N>
using Raw = std::conditional_t<sizeof(E) < 4 && sizeof(E) * N % 4 == 0,
                               Pack<std::uint32_t, (sizeof(E) * N + 3) / 4>, Pack<E, N>>;

template <int N, class E>
GRADOPS_DEVICE Raw<E, N> read_raw(const E* from) {
  return read_global(reinterpret_cast<const Raw<E, N>*>(from));
}

template <int N, class E>
GRADOPS_DEVICE void write_raw(E* to, const Raw<E, N>& raw) {
  write_global(reinterpret_cast<Raw<E, N>*>(to), raw);
}

// These convert between an element type and its sum type.
template <class E, int N>
GRADOPS_DEVICE Pack<Sum<E>, N> widened(const Raw<E, N>& raw) {
  if constexpr (kPaired<E, N>) {
    Pack<float, N> values;
    GRADOPS_UNROLL
    for (int i = 0; i < N / 2; ++i) widen_pair(raw[i], &values[2 * i], E{});
    return values;
  } else {
    return convert<Sum<E>>(raw);
  }
}

template <class E, int N>
GRADOPS_DEVICE Raw<E, N> narrowed(const Pack<Sum<E>, N>& values) {
  if constexpr (kPaired<E, N>) {
    Raw<E, N> raw;
    GRADOPS_UNROLL
    for (int i = 0; i < N / 2; ++i) raw[i] = narrow_pair(&values[2 * i], E{});
    return raw;
  } else {
    return convert<E>(values);
  }
}

template <int N, class E>
GRADOPS_DEVICE Pack<Sum<E>, N> load(const E* from) {
  return widened<E, N>(read_raw<N>(from));
}

template <class E, int N>
GRADOPS_DEVICE void store(E* to, const Pack<Sum<E>, N>& sums) {
  write_raw<N>(to, narrowed<E, N>(sums));
}

template <int N>
GRADOPS_DEVICE Pack<float, N> opaque(Pack<float, N> values) {
  GRADOPS_UNROLL
  for (int i = 0; i < N; ++i) values[i] = opaque(values[i]);
  return values;
}

// An operand, with offsets of the kernel's index type.
template <class E, class I>
struct Input {
  const E* data;
  I problem_step;
  Input(const Operand& operand)
      : data(static_cast<const E*>(operand.data)),
        problem_step(static_cast<I>(operand.problem_step)) {}
  GRADOPS_DEVICE const E* of(I problem) const { return data + problem * problem_step; }
};

// Where the slices of a sum go: a single one to the result, several to the workspace.
template <class E, class I>
struct SliceOutput {
  E* result;  // null unless the sums are rounded and go there
  Sum<E>* partial;
  I slices, size;
  SliceOutput(void* result, const Device& device, Index slices, Index size)
      : result(slices == 1 && !device.wide_sums ? static_cast<E*>(result) : nullptr),
        partial(static_cast<Sum<E>*>(slices == 1 ? result : device.workspace)),
        slices(static_cast<I>(slices)),
        size(static_cast<I>(size)) {}

  template <int N>
  GRADOPS_DEVICE void put(I problem, I slice, I offset, const Pack<Sum<E>, N>& sums) const {
    if (result) {
      store(result + problem * size + offset, sums);
    } else {
      store(partial + (problem * slices + slice) * size + offset, sums);
    }
  }
};

}  // namespace gradops::cuda
