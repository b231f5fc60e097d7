// How the rows of a mixture's tokens and of its experts' buffer are read, written and cleared.
#pragma once

#include "moe.cuh"

namespace stepgraph {

// Whether an access leaves its line in L2 as any other, or marks it as the first to go.
enum class Caching { keep, stream };

// A buffer that L2 cannot hold would only push out what it can.
inline Caching caching_for(Routing shape, Index row_bytes) {
  const int cache_bytes = device_attribute(cudaDevAttrL2CacheSize);
  return shape.experts * shape.capacity * row_bytes > cache_bytes ? Caching::stream : Caching::keep;
}

template <typename T, int N>
class Access {
 public:
  __device__ explicit Access(Caching caching) {
#if __CUDA_ARCH__ >= 800
    std::uint64_t keep, stream;
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(keep));
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(stream));
    policy_ = caching == Caching::keep ? keep : stream;
#endif
  }

  __device__ Pack<T, N> read(const T* source) const {
#if __CUDA_ARCH__ >= 800
    if constexpr (N > 1) {
      uint4 bits;
      asm volatile("ld.global.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                   : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)
                   : "l"(source), "l"(policy_));
      Pack<T, N> pack;
      memcpy(&pack, &bits, sizeof bits);
      return pack;
    }
#endif
    return load_raw<N>(source);
  }

  __device__ void write(T* target, Pack<T, N> pack) const {
#if __CUDA_ARCH__ >= 800
    if constexpr (N > 1) {
      uint4 bits;
      memcpy(&bits, &pack, sizeof bits);
      asm volatile("st.global.L2::cache_hint.v4.u32 [%4], {%0, %1, %2, %3}, %5;" ::"r"(bits.x),
                   "r"(bits.y), "r"(bits.z), "r"(bits.w), "l"(target), "l"(policy_));
      return;
    }
#endif
    *reinterpret_cast<Pack<T, N>*>(target) = pack;
  }

 private:
  std::uint64_t policy_;
};

// Calls `body` with an element and with how many of them move at once, given where rows start.
template <typename Body>
void dispatch_packs(Dtype dtype, Index width, Body body) {
  dispatch(dtype, [&](auto zero) {
    constexpr int kWide = 16 / sizeof(zero);
    if (width % kWide == 0) return body(zero, std::integral_constant<int, kWide>{});
    body(zero, std::integral_constant<int, 1>{});
  });
}

constexpr int kChoices = 2;  // whose rows are in flight together

struct Choice {
  Index start = -1;  // of its row in the buffer
  float weight = 0;
  __device__ bool is_kept() const { return start >= 0; }
};

struct Choices {
  Routing shape;
  Index width;
  const Index* rows;
  const float* weights;  // or 1 for all

  // A program may come from a file, so a row outside the buffer counts as dropped.
  __device__ Choice of(Index token, int j) const {
    if (j >= shape.k) return {};
    const Index row = rows[token * shape.k + j];
    const float weight = weights ? weights[token * shape.k + j] : 1;
    if (row < 0 || row >= shape.experts * shape.capacity) return {};
    return {row * width, weight};
  }
};

// tokens[token] = the sum of weight * buffer[row] over its choices, with a thread a pack.
template <typename T, int N>
struct Gather {
  static constexpr int kThreads = 256;
  Choices choices;
  const T* buffer;
  T* tokens;
  Caching reading, writing;
  int lane_bits = 0;  // 2^lane_bits threads share a token

  Gather(Choices choices, Address buffer, Address tokens)
      : choices(choices), buffer(as<const T>(buffer)), tokens(as<T>(tokens)) {
    reading = writing = caching_for(choices.shape, choices.width * sizeof(T));
    while ((N << lane_bits) < choices.width && (1 << lane_bits) < kThreads) ++lane_bits;
  }

  unsigned blocks() const { return ceil_div<Index>(choices.shape.tokens, kThreads >> lane_bits); }

  __device__ void run(unsigned block) const {
    const Access<T, N> reader(reading), writer(writing);
    const Index token = block * (kThreads >> lane_bits) + (threadIdx.x >> lane_bits);
    if (token >= choices.shape.tokens) return;
    const int lanes = 1 << lane_bits, lane = threadIdx.x & (lanes - 1);
#pragma unroll 1
    for (Index column = lane * N; column < choices.width; column += lanes * N) {
      Pack<float, N> sum = {};
#pragma unroll 1
      for (int j = 0; j < choices.shape.k; j += kChoices) {
        Choice some[kChoices];
        Pack<T, N> packs[kChoices] = {};
#pragma unroll
        for (int c = 0; c < kChoices; ++c) some[c] = choices.of(token, j + c);
#pragma unroll
        for (int c = 0; c < kChoices; ++c) {
          if (some[c].is_kept()) packs[c] = reader.read(buffer + some[c].start + column);
        }
#pragma unroll
        for (int c = 0; c < kChoices; ++c) {
          const Pack<float, N> values = convert<float>(packs[c]);
#pragma unroll
          for (int i = 0; i < N; ++i) sum.at[i] += some[c].weight * values.at[i];
        }
      }
      writer.write(tokens + token * choices.width + column, convert<T>(sum));
    }
  }
};

// Warps, at least one an expert, are dealt out over the experts and take turns at their idle rows.
struct Cleaner {
  unsigned expert, turn, turns;

  __device__ Cleaner(unsigned warp, unsigned warps, unsigned experts)
      : expert(warp % experts), turn(warp / experts), turns(ceil_div(warps - expert, experts)) {}

  template <typename T, int N>
  __device__ void clear(Routing shape, Index width, Index load, T* buffer) const {
    const Index used = min(max(load, Index{0}), shape.capacity);
#pragma unroll 1
    for (Index slot = used + turn; slot < shape.capacity; slot += turns) {
      T* row = buffer + (expert * shape.capacity + slot) * width;
#pragma unroll 1
      for (Index column = threadIdx.x % 32 * N; column < width; column += 32 * N) {
        store(row + column, Pack<float, N>{});
      }
    }
  }
};

}  // namespace stepgraph
