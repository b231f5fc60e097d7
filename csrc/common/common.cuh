// What all kernels share: dtypes, 16-byte accesses, fixed-order sums, and error checks.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "common/api.h"

namespace stepgraph {

inline void check(cudaError_t status, const char* what) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string(what) + ": " + cudaGetErrorString(status));
  }
}

inline void check_launch(const char* kernel) { check(cudaGetLastError(), kernel); }

inline cudaStream_t as_stream(Address stream) { return reinterpret_cast<cudaStream_t>(stream); }

template <typename T>
__host__ __device__ T* as(Address address) {
  return reinterpret_cast<T*>(address);
}

template <typename T>
__host__ __device__ constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

inline int device_attribute(cudaDeviceAttr which) {
  int device = 0, value = 0;
  check(cudaGetDevice(&device), "cudaGetDevice");
  check(cudaDeviceGetAttribute(&value, which, device), "cudaDeviceGetAttribute");
  return value;
}

inline int multiprocessors() { return device_attribute(cudaDevAttrMultiProcessorCount); }

// Calls `body` with a value of the C++ type that `dtype` names.
template <typename Body>
void dispatch(Dtype dtype, Body body) {
  switch (dtype) {
    case Dtype::f32: return body(float{});
    case Dtype::f16: return body(__half{});
    case Dtype::bf16: return body(__nv_bfloat16{});
  }
}

// N elements that move in as few accesses as 16 bytes each allow.
template <typename T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T at[N];
};

template <int N, typename T>
__device__ __forceinline__ Pack<T, N> load_raw(const T* source) {
  return *reinterpret_cast<const Pack<T, N>*>(source);
}

template <typename To, typename From, int N>
__device__ __forceinline__ Pack<To, N> convert(const Pack<From, N>& from) {
  Pack<To, N> to;
#pragma unroll
  for (int i = 0; i < N; ++i) to.at[i] = static_cast<To>(static_cast<float>(from.at[i]));
  return to;
}

template <int N, typename T>
__device__ __forceinline__ Pack<float, N> load(const T* source) {
  return convert<float>(load_raw<N>(source));
}

template <int N, typename T>
__device__ __forceinline__ void store(T* target, const Pack<float, N>& values) {
  *reinterpret_cast<Pack<T, N>*>(target) = convert<T>(values);
}

template <typename T>
__device__ __forceinline__ T warp_sum(T value) {
#pragma unroll
  for (int step = 16; step > 0; step /= 2) value += __shfl_xor_sync(0xffffffffu, value, step);
  return value;
}

// The block's sum, in every thread, always added in the same order. All threads must call it.
template <typename T>
__device__ __forceinline__ T block_sum(T value) {
  __shared__ T of_warp[32];
  const int lane = threadIdx.x % 32;
  value = warp_sum(value);
  __syncthreads();  // an earlier call may still be reading
  if (lane == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  return warp_sum(lane < blockDim.x / 32 ? of_warp[lane] : T(0));
}

}  // namespace stepgraph
