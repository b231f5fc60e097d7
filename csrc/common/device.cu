// Whether this build's kernels run on the current device and driver.
#include "common/common.cuh"

namespace stepgraph {

static __global__ void probe_kernel() {}

std::string why_unusable() {
  cudaFuncAttributes attributes;
  const cudaError_t status = cudaFuncGetAttributes(&attributes, probe_kernel);
  cudaGetLastError();
  return status == cudaSuccess ? "" : cudaGetErrorString(status);
}

}  // namespace stepgraph
