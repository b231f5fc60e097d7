// What the attention kernels need prepared: their sizes and tensor maps.
#include "attention/attention.cuh"

namespace stepgraph {
namespace attention {

constexpr std::int64_t kCachedBytes = 16 << 20;  // of streamed tiles; a third of the L2 cache

Problem::Problem(const Attention& op)
    : Attention(op),
      map(mask),
      query_tiles(map.query_tiles),
      key_tiles(map.key_tiles),
      sharing(heads / key_heads),
      log2_scale(scale * M_LOG2E),
      keep_scale(seed ? 65536.0 / (65536 - dropped) : 1),
      threshold(threshold_for(dropped)) {
  const auto bytes = std::int64_t{4} * batches * heads * std::max(queries, keys) * width;
  sections = ceil_div(bytes, kCachedBytes);
}

CUtensorMap tensor_map(const Attention& op, const Heads& tensor, int heads, int positions,
                       int width) {
  const auto wide = [](std::int64_t x) { return static_cast<cuuint64_t>(x); };
  const cuuint64_t sizes[] = {wide(width), wide(positions), wide(heads), wide(op.batches)};
  const cuuint64_t strides[] = {wide(2 * tensor.position), wide(2 * tensor.head),
                                wide(2 * tensor.batch)};
  const cuuint32_t box[] = {64, kTile, 1, 1};
  return hopper::encode_map(tensor.at, 4, sizes, strides, box, CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
}

}  // namespace attention

unsigned attention_dropout_threshold(int dropped) { return attention::threshold_for(dropped); }

TilesOfBlocks attention_tiles_of_blocks(int width, bool changed) {
  using namespace attention;
  TilesOfBlocks tiles;
  dispatch_form(width, changed, false, [&](auto form) {
    using Form = decltype(form);
    tiles = {Form::Forward::kGroups, Form::Queries::kGroups, 1};
  });
  return tiles;
}

}  // namespace stepgraph
