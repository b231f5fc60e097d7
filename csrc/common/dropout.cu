// A dropout mask by itself. In a compiled step, add_norm mostly draws the same bits on its way.
#include "common/matrix.h"
#include "common/random.cuh"

namespace stepgraph {
namespace {

constexpr int kThreads = 256;

__global__ void draw_mask_kernel(Address seed, unsigned threshold, std::uint8_t* mask,
                                 std::int64_t octets) {
  const std::int64_t index = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index < octets) mask[index] = draw_octet(seed, index, threshold);
}

}  // namespace

void draw_mask(Address seed, unsigned threshold, Address mask, std::int64_t octets,
               Address stream) {
  if (octets == 0) return;
  const auto blocks = static_cast<unsigned>(ceil_div<std::int64_t>(octets, kThreads));
  draw_mask_kernel<<<blocks, kThreads, 0, as_stream(stream)>>>(seed, threshold,
                                                               as<std::uint8_t>(mask), octets);
  check_launch("draw_mask");
}

}  // namespace stepgraph
