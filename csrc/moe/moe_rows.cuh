// How the rows of a mixture's tokens and of its experts' buffer are read, written and cleared.
#pragma once

#include <algorithm>

#include "moe/moe.cuh"

namespace stepgraph {

// Whether an access leaves its line in L2 as any other, or marks it as the first to go.
enum class Caching { keep, stream };

// A buffer that L2 cannot hold would only push out what it can.
inline Caching caching_for(Routing shape, Index row_bytes) {
  const int cache_bytes = device_attribute(cudaDevAttrL2CacheSize);
  return shape.experts * shape.capacity * row_bytes > cache_bytes ? Caching::stream : Caching::keep;
}

// While a kernel waits for the one before it, its first blocks keep the memory busy: they ask L2
// for this much of what they will read. That is safe even if the earlier kernel still writes it.
constexpr Index kAheadBytes = 8 << 20;

inline int tokens_ahead(Index bytes_of_token) {
  return bytes_of_token ? kAheadBytes / bytes_of_token : 0;
}

__device__ __forceinline__ void prefetch(const void* source) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(source));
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
      asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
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

constexpr int kChoices = 2, kPacks = 2;  // rows, and packs of each, that a thread has in flight

// 2^bits neighbouring threads share a token, and stride through its row.
template <int N>
struct Team {
  int bits;

  Team(Index width, int fewest_bits, int block_threads) : bits(fewest_bits) {
    while ((N * kPacks << bits) < width && (1 << bits) < block_threads) ++bits;
  }

  unsigned blocks(Index tokens, int block_threads) const {
    return ceil_div<Index>(tokens, block_threads >> bits);
  }
  __device__ unsigned number(unsigned block, int block_threads) const {
    return block * (block_threads >> bits) + (threadIdx.x >> bits);
  }
  __device__ int lane() const { return threadIdx.x & ((1 << bits) - 1); }
  __device__ int step() const { return N << bits; }
};

struct Choice {
  Index start = -1;  // of its row in the buffer
  float weight = 0;
  __device__ bool is_kept() const { return start >= 0; }
};

struct Choices {
  Routing shape;
  int width;
  const Index* rows;
  const float* weights;  // or 1 for all

  // A program may come from a file, so a row outside the buffer counts as dropped.
  __device__ bool has(Index row) const { return row >= 0 && row < shape.experts * shape.capacity; }

  __device__ Choice of(Index token, int j) const {
    if (j >= shape.k) return {};
    const Index row = rows[token * shape.k + j];
    const float weight = weights ? weights[token * shape.k + j] : 1;
    return has(row) ? Choice{row * width, weight} : Choice{};
  }

  // The table may not be written yet. It is then a wrong guess, and L1 must not keep it.
  template <typename T>
  __device__ void prefetch_rows(Index token, const T* column) const {
#pragma unroll
    for (int j = 0; j < kChoices; ++j) {
      const Index row = j < shape.k ? __ldcg(rows + token * shape.k + j) : -1;
      if (has(row)) prefetch(column + row * width);
    }
  }
};

template <typename Body>
__device__ __forceinline__ void for_packs_and_choices(Body body) {
#pragma unroll
  for (int i = 0; i < kPacks * kChoices; ++i) body(i / kChoices, i % kChoices);
}

// A token's choices from the j-th on, and a thread's packs of their rows. What is absent is zero.
template <typename T, int N>
struct ChosenRows {
  Choice choices[kChoices];
  Pack<T, N> packs[kPacks][kChoices] = {};

  __device__ __forceinline__ ChosenRows(const Choices& all, Index token, int j, Access<T, N> reader,
                                        const T* buffer, int column, int step) {
#pragma unroll
    for (int c = 0; c < kChoices; ++c) choices[c] = all.of(token, j + c);
#pragma unroll
    for (int i = 0; i < kPacks * kChoices; ++i) {
      const int c = i / kPacks, p = i % kPacks;
      if (buffer && choices[c].is_kept() && column + p * step < all.width) {
        packs[p][c] = reader.read(buffer + choices[c].start + column + p * step);
      }
    }
  }
};

// tokens[token] = the sum of weight * buffer[row] over its choices.
template <typename T, int N>
struct Gather {
  static constexpr int kThreads = 256;
  Choices choices;
  const T* buffer;
  T* tokens;
  Team<N> team;
  unsigned ahead;
  Caching reading, writing;

  Gather(Choices choices, Address buffer, Address tokens)
      : choices(choices),
        buffer(as<const T>(buffer)),
        tokens(as<T>(tokens)),
        team(choices.width, 0, kThreads),
        ahead(std::min<Index>(tokens_ahead(kChoices * sizeof(T) * choices.width),
                              choices.shape.tokens)) {
    reading = writing = caching_for(choices.shape, choices.width * sizeof(T));
  }

  unsigned blocks() const { return team.blocks(choices.shape.tokens, kThreads); }

  // This includes the wait for earlier kernels.
  __device__ void run(unsigned block) const {
    const Access<T, N> reader(reading), writer(writing);
    const unsigned token = team.number(block, kThreads);
    const int first = team.lane() * N, step = team.step(), width = choices.width;
    for (int column = first; token < ahead && column < width; column += step) {
      choices.prefetch_rows(token, buffer + column);
    }
    await_earlier_kernels();
    if (token >= choices.shape.tokens) return;
#pragma unroll 1
    for (int column = first; column < width; column += kPacks * step) {
      Pack<float, N> sums[kPacks] = {};
#pragma unroll 1
      for (int j = 0; j < choices.shape.k; j += kChoices) {
        const ChosenRows<T, N> rows(choices, token, j, reader, buffer, column, step);
        for_packs_and_choices([&](int p, int c) {
          const Pack<float, N> values = convert<float>(rows.packs[p][c]);
#pragma unroll
          for (int i = 0; i < N; ++i) sums[p].at[i] += rows.choices[c].weight * values.at[i];
        });
      }
#pragma unroll
      for (int p = 0; p < kPacks; ++p) {
        T* target = tokens + Index{token} * width + column + p * step;
        if (column + p * step < width) writer.write(target, convert<T>(sums[p]));
      }
    }
  }
};

// The first warps, at least one an expert, are dealt out over the experts and take turns at their
// idle rows.
struct Cleaner {
  static constexpr unsigned kEnough = 4096;  // to keep the memory busy
  bool has_work;
  unsigned expert = 0, turn = 0, turns = 0;

  __device__ Cleaner(unsigned warp, unsigned warps, unsigned experts) {
    warps = min(warps, max(kEnough, experts));
    has_work = warp < warps;
    if (has_work)
      expert = warp % experts, turn = warp / experts, turns = ceil_div(warps - expert, experts);
  }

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
