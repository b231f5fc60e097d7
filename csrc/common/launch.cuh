// Launches that overlap the kernel before them.
//
// Where kernels are short, the gap between two of them counts. From Hopper on, a
// kernel's blocks can start while the one before it drains (programmatic dependent launch). Hence,
// in every kernel that `launch_early` starts:
//   - Each thread calls await_earlier_kernels() before it writes, returns, or reads what the
//     previous kernel may write, unless that only serves a prefetch.
//   - No pointer is __restrict__, which would let the compiler move a load above that call.
#pragma once

#include "common/common.cuh"

namespace stepgraph {

// It also lets the next kernel start.
__device__ __forceinline__ void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

template <typename... Parameters, typename... Arguments>
void launch_early(const char* name, void (*kernel)(Parameters...), dim3 grid, dim3 block,
                  Address stream, Arguments... arguments) {
  // The code decides, not the device: a new chip may be running a build without the wait.
  cudaFuncAttributes code;
  check(cudaFuncGetAttributes(&code, kernel), name);
  cudaLaunchAttribute early = {cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config = {grid, block, 0, as_stream(stream), &early};
  config.numAttrs = code.ptxVersion >= 90;
  check(cudaLaunchKernelEx(&config, kernel, arguments...), name);
}

}  // namespace stepgraph
