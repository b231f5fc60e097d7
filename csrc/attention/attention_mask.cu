// Makes the map of a mask's tiles. It runs on any GPU.
//
// A key is compared with the extremes of a whole tile of queries first. That settles all tiles but
// those on an edge of the mask, and only these are evaluated element by element.
#include "attention/attention_mask.cuh"

namespace stepgraph {
namespace attention {
namespace {

constexpr int kThreads = 512, kWarps = kThreads / 32;
constexpr unsigned kAll = 0xffffffffu;

__device__ Word word_of(bool low, bool high) {
  return __ballot_sync(kAll, low) | Word{__ballot_sync(kAll, high)} << 32;
}

// Of one term over a tile of queries.
struct Extremes {
  std::int64_t least[2], most[2];  // of the lowest and the highest labels allowed
};

struct Verdict {
  bool some, all;  // queries of the tile may, and surely do, see the key
};

struct Classifier {
  const TileMap& map;
  const DenseMask& dense;
  const Extremes* extremes;
  int matrix, first;  // the tile's first query

  __device__ const std::uint8_t* column_of(int key) const {
    return as<const std::uint8_t>(dense.at) + matrix / map.heads * dense.batch +
           matrix % map.heads * dense.head + key * dense.key;
  }

  __device__ Verdict at_a_glance(int key) const {
    if (key >= map.keys || (map.causal && key >= first + kTile)) return {false, false};
    Verdict any{false, false};
    if (dense.at)
      any = dense.query ? Verdict{true, false} : Verdict{!!*column_of(key), !!*column_of(key)};
    for (int alternative = 0; alternative < map.alternatives; ++alternative) {
      Verdict each{true, true};
      for (int term = alternative * map.terms; term < (alternative + 1) * map.terms; ++term) {
        const auto label = map.labels_of(term, matrix)[key];
        const Extremes& of = extremes[term];
        each.some &= of.least[0] <= label && label <= of.most[1];
        each.all &= of.most[0] <= label && label <= of.least[1];
      }
      any.some |= each.some, any.all |= each.all;
    }
    any.all &= !map.causal || key <= first;
    return any;
  }

  // A bit for each query.
  __device__ Word exactly(int key) const {
    Word word = 0;
    if (dense.at) {
      const std::uint8_t* column = column_of(min(key, map.keys - 1));
#pragma unroll 32
      for (int i = 0; i < kTile; ++i)
        word |= Word(column[min(first + i, map.queries - 1) * dense.query] != 0) << i;
    } else {
      word = map.evaluate<true, kTile>(matrix, key, first, [](int i) { return i; });
    }
    return word & map.reachable<true>(key, first);
  }
};

// A block takes a tile of queries, and each of its warps a tile of keys at a time.
__global__ void __launch_bounds__(kThreads)
    classify_tiles_kernel(const __grid_constant__ TileMap map,
                          const __grid_constant__ DenseMask dense, bool visit_empty_rows,
                          const bool* visit_all) {
  __shared__ Extremes extremes[kMostMaskTerms];
  __shared__ unsigned long long served;  // a bit for each query that sees a key
  __shared__ int slots_taken;
  const int matrix = blockIdx.x / map.query_tiles, tile = blockIdx.x % map.query_tiles;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, first = tile * kTile;
  if (threadIdx.x == 0) served = 0, slots_taken = 0;
  for (int i = warp; i < 2 * map.alternatives * map.terms; i += kWarps) {
    const std::int64_t* bounds = map.bounds_of(i / 2, i % 2, matrix);
    const auto a = bounds[min(first + lane, map.queries - 1)];
    const auto b = bounds[min(first + lane + 32, map.queries - 1)];
    auto least = min(a, b), most = max(a, b);
    for (int step = 16; step > 0; step /= 2) {
      least = min(least, __shfl_xor_sync(kAll, least, step));
      most = max(most, __shfl_xor_sync(kAll, most, step));
    }
    if (lane == 0) extremes[i / 2].least[i % 2] = least, extremes[i / 2].most[i % 2] = most;
  }
  __syncthreads();

  const Classifier classify{map, dense, extremes, matrix, first};
  std::uint8_t* codes = as<std::uint8_t>(map.codes) + map.index_of(matrix, tile, 0);
  Word seeing = 0;
  for (int key_tile = warp; key_tile < map.key_tiles; key_tile += kWarps) {
    Word of_key[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int key = key_tile * kTile + half * 32 + lane;
      const Verdict verdict = classify.at_a_glance(key);
      of_key[half] = verdict.all ? ~0ull : verdict.some ? classify.exactly(key) : 0;
      seeing |= of_key[half];
    }
    const Word shared = word_of(of_key[0] == ~0ull, of_key[1] == ~0ull);
    unsigned code = shared == 0 ? kSkipped : shared == ~0ull ? kWhole : kShared;
    if (shared != word_of(of_key[0], of_key[1])) {
      const bool rationed = map.slots < map.key_tiles;
      const int slot = __shfl_sync(kAll, rationed && lane == 0 ? atomicAdd(&slots_taken, 1) : 0, 0);
      code = slot < map.slots ? kStored + slot : kComputed;
    }
    if (code >= kStored) {
      Word* words = map.slot_of(matrix, tile, key_tile, code);
      words[kTile + lane] = of_key[0], words[kTile + 32 + lane] = of_key[1];
      for (int query = 0; query < kTile; ++query) {
        const Word word = word_of(of_key[0] >> query & 1, of_key[1] >> query & 1);
        if (lane == 0) words[query] = word;
      }
    }
    if (lane == 0) {
      codes[key_tile] = code;
      as<Word>(map.shared)[map.index_of(matrix, tile, key_tile)] = shared;
    }
  }
  if (visit_empty_rows && seeing) atomicOr(&served, seeing);
  __syncthreads();

  const bool some_are_empty = visit_empty_rows && ~served & map.lowest_bits(map.queries - first);
  if (!(some_are_empty || (visit_all && *visit_all))) return;
  for (int key_tile = threadIdx.x; key_tile < map.key_tiles; key_tile += kThreads)
    if (codes[key_tile] == kSkipped) codes[key_tile] = kShared;
}

// A block takes one matrix for one kernel. The keys' kernel starts from the last queries, which all
// its blocks then find in the cache.
__global__ void __launch_bounds__(kThreads)
    list_visits_kernel(const __grid_constant__ TileMap map, int3 tiles_of_blocks) {
  const int matrix = blockIdx.x, lane = threadIdx.x % 32;
  const auto kernel = static_cast<Kernel>(blockIdx.y);
  const bool transposed = kernel == kKeys;
  const int owned = transposed           ? tiles_of_blocks.z
                    : kernel == kQueries ? tiles_of_blocks.y
                                         : tiles_of_blocks.x;
  const int tiles = transposed ? map.key_tiles : map.query_tiles;
  const int others = transposed ? map.query_tiles : map.key_tiles, blocks = ceil_div(tiles, owned);
  Turn *ordered = map.turns_of(matrix, kernel), *counted = ordered + tiles;

  for (int block = threadIdx.x / 32; block < blocks; block += kWarps) {
    Visit* visits = map.visits_of(matrix, kernel, block);
    int count = 0;
    for (int i = lane; i < others + lane; i += 32) {
      Visit visit{transposed ? others - 1 - i : i, 0};
      for (int own = block * owned, byte = 0; i < others && byte < owned && own < tiles;
           ++own, ++byte) {
        const auto at = transposed ? map.index_of(matrix, visit.tile, own)
                                   : map.index_of(matrix, own, visit.tile);
        visit.codes |= as<const std::uint8_t>(map.codes)[at] << 8 * byte;
      }
      const unsigned needed = __ballot_sync(kAll, visit.codes);
      if (visit.codes) visits[count + __popc(needed & (1u << lane) - 1)] = visit;
      count += __popc(needed);
    }
    if (lane == 0) counted[block] = {block, count};
  }
  __syncthreads();
  for (int block = threadIdx.x; block < blocks; block += kThreads) {
    const Turn own = counted[block];
    int rank = 0;
    for (int other = 0; other < blocks; ++other) {
      const int visits = counted[other].visits;
      rank += visits > own.visits || (visits == own.visits && other < block);
    }
    ordered[rank] = own;
  }
}

}  // namespace
}  // namespace attention

void map_attention_tiles(const AttentionMask& mask, DenseMask dense, TilesOfBlocks tiles,
                         bool visit_empty_rows, Address visit_all, Address stream) {
  using namespace attention;
  const TileMap map(mask);
  const int matrices = mask.batches * mask.heads;
  classify_tiles_kernel<<<matrices * map.query_tiles, kThreads, 0, as_stream(stream)>>>(
      map, dense, visit_empty_rows, as<const bool>(visit_all));
  list_visits_kernel<<<dim3(matrices, 3), kThreads, 0, as_stream(stream)>>>(
      map, {tiles[kForward], tiles[kQueries], tiles[kKeys]});
  check_launch("map_attention_tiles");
}

}  // namespace stepgraph
