// The host's side of hopper.cuh.
#include "sm90/hopper.cuh"

namespace stepgraph {
namespace {

// From the driver, which the extension does not link.
auto tensor_map_encoder() {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                         cudaEnableDefault),
        "cuTensorMapEncodeTiled");
  if (!function) throw std::runtime_error("the driver has no cuTensorMapEncodeTiled");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

// The driver needs one, and a thread of autograd's has none until its first launch.
void bind_context() {
  int device = 0;
  check(cudaGetDevice(&device), "cudaGetDevice");
  check(cudaSetDevice(device), "cudaSetDevice");
}

// Its launch bound tells the host whether the code that was loaded is sm_90a's.
__global__ void __launch_bounds__(STEPGRAPH_HOPPER ? 64 : 32) probe_kernel() {}

}  // namespace

bool has_hopper() {
  cudaFuncAttributes loaded;
  check(cudaFuncGetAttributes(&loaded, probe_kernel), "cudaFuncGetAttributes");
  return loaded.maxThreadsPerBlock == 64;
}

CUtensorMap hopper::encode_map(Address at, int rank, const cuuint64_t* sizes,
                               const cuuint64_t* strides, const cuuint32_t* box,
                               CUtensorMapL2promotion promotion, CUtensorMapDataType type) {
  static const auto encode = tensor_map_encoder();
  const cuuint32_t steps[] = {1, 1, 1, 1, 1};
  bind_context();
  CUtensorMap map;
  const CUresult status = encode(&map, type, rank, as<void>(at), sizes, strides, box, steps,
                                 CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                 promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("cuTensorMapEncodeTiled gave " + std::to_string(status));
  }
  return map;
}

}  // namespace stepgraph
