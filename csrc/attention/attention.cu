// What the attention kernels need prepared: their sizes, tensor maps and masks.
#include "attention/attention.cuh"

namespace stepgraph {
namespace attention {
namespace {

constexpr std::int64_t kCachedBytes = 16 << 20;  // of streamed tiles; a third of the L2 cache

constexpr int kPackRows = 4, kPackThreads = kTile / kPackRows * 32;  // rows for each warp

__device__ std::uint64_t word_of(bool low, bool high) {
  return __ballot_sync(0xffffffffu, low) | std::uint64_t{__ballot_sync(0xffffffffu, high)} << 32;
}

// A block turns a tile into a word for each query, and then those into a word for each key.
__global__ void attention_mask_kernel(BooleanMask mask, int queries, int keys,
                                      std::uint64_t* words) {
  __shared__ std::uint64_t of_query[kTile];
  const int key_tiles = ceil_div(keys, kTile), query_tiles = ceil_div(queries, kTile);
  const int matrix = blockIdx.x / key_tiles / query_tiles;
  const int lane = threadIdx.x % 32, first = threadIdx.x / 32 * kPackRows;
  const int query = blockIdx.x / key_tiles % query_tiles * kTile + first;
  const int key = blockIdx.x % key_tiles * kTile + lane;
  const auto* source = as<const std::uint8_t>(mask.at) + matrix / mask.heads * mask.batch +
                       matrix % mask.heads * mask.head;
  std::uint8_t allowed[kPackRows][2];
#pragma unroll
  for (int i = 0; i < 2 * kPackRows; ++i) {
    const int row = query + i / 2, column = key + i % 2 * 32;
    const bool inside = row < queries && column < keys;
    allowed[i / 2][i % 2] = inside ? source[row * mask.query + column * mask.key] : 0;
  }
  words += std::int64_t{blockIdx.x} * 2 * kTile;
#pragma unroll
  for (int i = 0; i < kPackRows; ++i) {
    const auto word = word_of(allowed[i][0], allowed[i][1]);
    if (lane == 0) words[first + i] = of_query[first + i] = word;
  }
  __syncthreads();
  for (int column = first; column < first + kPackRows; ++column) {
    const auto word = word_of(of_query[lane] >> column & 1, of_query[lane + 32] >> column & 1);
    if (lane == 0) words[kTile + column] = word;
  }
}

}  // namespace

Problem::Problem(const Attention& op)
    : Attention(op),
      query_tiles(ceil_div(queries, kTile)),
      key_tiles(ceil_div(keys, kTile)),
      sharing(heads / key_heads),
      log2_scale(scale * M_LOG2E),
      keep_scale(seed ? 65536.0 / (65536 - dropped) : 1),
      threshold(threshold_for(dropped)) {
  const auto bytes = std::int64_t{4} * batches * heads * std::max(queries, keys) * width;
  sections = ceil_div(bytes, kCachedBytes);
}

CUtensorMap tensor_map(const Attention& op, const Heads& tensor, int heads, int positions) {
  const auto wide = [](std::int64_t x) { return static_cast<cuuint64_t>(x); };
  const cuuint64_t sizes[] = {wide(op.width), wide(positions), wide(heads), wide(op.batches)};
  const cuuint64_t strides[] = {wide(2 * tensor.position), wide(2 * tensor.head),
                                wide(2 * tensor.batch)};
  const cuuint32_t box[] = {64, kTile, 1, 1};
  return hopper::encode_map(tensor.at, 4, sizes, strides, box, CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
}

}  // namespace attention

void pack_attention_mask(BooleanMask mask, int queries, int keys, Address words, Address stream) {
  const int tiles = ceil_div(queries, kAttentionTile) * ceil_div(keys, kAttentionTile);
  attention::attention_mask_kernel<<<mask.batches * mask.heads * tiles, attention::kPackThreads, 0,
                                     as_stream(stream)>>>(mask, queries, keys,
                                                          as<std::uint64_t>(words));
  check_launch("pack_attention_mask");
}

}  // namespace stepgraph
