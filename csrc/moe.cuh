// What the kernels of a mixture share: the check of their sizes, and their launch.
//
// They are short, so the gap between two of them counts. From Hopper on, a kernel's blocks start
// while the kernel before it drains (programmatic dependent launch). Hence, in every kernel:
//   - Each thread calls await_earlier_kernels() before it reads or writes memory. Only a prefetch
//     into L2 may come first: that cache is coherent, so it never keeps a stale value.
//   - No pointer is __restrict__, which would let the compiler move a load above that call.
#pragma once

#include <climits>

#include "common.cuh"
#include "moe.h"

namespace stepgraph {

using Index = std::int64_t;

inline void check_shape(Routing shape) {
  const bool is_valid = shape.tokens > 0 && shape.k > 0 && shape.k <= shape.experts &&
                        shape.capacity > 0 && shape.tokens <= INT_MAX / shape.k &&
                        shape.capacity <= INT_MAX / shape.experts;
  if (!is_valid) throw std::invalid_argument("moe: the tokens, experts, k or capacity do not fit");
}

__device__ __forceinline__ void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

__device__ __forceinline__ void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ __forceinline__ void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  admit_next_kernel();
}

template <typename... Parameters, typename... Arguments>
void launch_early(const char* name, void (*kernel)(Parameters...), unsigned blocks, int threads,
                  Address stream, Arguments... arguments) {
  // The code decides, not the device: a new chip may be running a build without the wait.
  cudaFuncAttributes code;
  check(cudaFuncGetAttributes(&code, kernel), name);
  cudaLaunchAttribute early = {cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config = {dim3(blocks), dim3(threads), 0, as_stream(stream), &early};
  config.numAttrs = code.ptxVersion >= 90;
  check(cudaLaunchKernelEx(&config, kernel, arguments...), name);
}

}  // namespace stepgraph
