// The way to a chunk's state, in any width. A thread works on a run of N elements from i.
#pragma once

#include "optim/encodings.cuh"

namespace stepgraph {

template <std::size_t kBytes>
using Word =
    std::conditional_t<kBytes == 4, unsigned, std::conditional_t<kBytes == 8, uint2, uint4>>;

// For what passes through once. Marking it so leaves L2 to p, which LAMB reads again.
template <int N, typename T>
__device__ __forceinline__ Pack<T, N> load_once(const T* source) {
  using Raw = Word<sizeof(T) * N>;
  Raw raw[sizeof(T) * N / sizeof(Raw)];
#pragma unroll
  for (int k = 0; k < sizeof(raw) / sizeof(Raw); ++k)
    raw[k] = __ldcs(reinterpret_cast<const Raw*>(source) + k);
  Pack<T, N> values;
  memcpy(&values, raw, sizeof(raw));
  return values;
}

template <int N, typename T>
__device__ __forceinline__ void store_once(T* target, const Pack<T, N>& values) {
  using Raw = Word<sizeof(T) * N>;
  Raw raw[sizeof(T) * N / sizeof(Raw)];
  memcpy(raw, &values, sizeof(raw));
#pragma unroll
  for (int k = 0; k < sizeof(raw) / sizeof(Raw); ++k)
    __stcs(reinterpret_cast<Raw*>(target) + k, raw[k]);
}

// Into L2, by a block of kThreads. A chunk has at most a line for each thread.
__device__ __forceinline__ void prefetch(Address at, unsigned bytes) {
  const unsigned offset = threadIdx.x * 128;
  if (offset < bytes) asm volatile("prefetch.global.L2 [%0];" ::"l"(at + offset));
}

// Where a chunk's state lies.
struct Places {
  Address p, m, v, copy, m_exponents, v_exponents;
  unsigned first;  // the place of its first element in the tensor
  int count;       // with the padding
  Dtype copy_type;
  bool split;

  Places() = default;
  __device__ Places(const Segment& segment, const Chunk& chunk) {
    const int bytes = bytes_of(segment.width);
    const auto at = [](Address base, std::int64_t offset) { return base ? base + offset : 0; };
    p = segment.master + chunk.start * (segment.split ? bytes : 4);
    m = at(segment.m, chunk.start * bytes), v = segment.v + chunk.start * bytes;
    copy = at(segment.copy, chunk.start * 2);
    m_exponents = segment.m_exponents + chunk.start / kGroup;
    v_exponents = segment.v_exponents + chunk.start / kGroup;
    first = static_cast<unsigned>(segment.first + chunk.start);
    count = ceil_div(chunk.count, kGroup) * kGroup;
    copy_type = segment.copy_type, split = segment.split;
  }
};

// Fetching is apart from decoding, so that all of a run's loads are under way before any is used.
template <Width kWidth, int N>
class State {
  static constexpr int kBytes = bytes_of(kWidth);
  using Halves = Split<kBytes == 1 ? 1 : 2, N>;

 public:
  using Master = Words<N>;  // fp32, or the words of a Split
  using First = Moment<kWidth, true, N>;
  using Second = Moment<kWidth, false, N>;

  __device__ State(const Places& at, unsigned seed) : at_(at), seed_(seed) {}

  __device__ int count() const { return at_.count; }
  __device__ bool has_m() const { return at_.m; }

  __device__ __forceinline__ void prefetch() const {
    stepgraph::prefetch(at_.p, at_.count * (is_split() ? kBytes : 4));
    stepgraph::prefetch(at_.copy, is_split() ? at_.count * 2 : 0);
    stepgraph::prefetch(at_.m, at_.count * kBytes), stepgraph::prefetch(at_.v, at_.count * kBytes);
    stepgraph::prefetch(at_.m_exponents, at_.count / kGroup);
    stepgraph::prefetch(at_.v_exponents, at_.count / kGroup);
  }

  // `kAgain` if it will soon be read again.
  template <bool kAgain>
  __device__ __forceinline__ Master fetch_p(int i) const {
    if (!is_split()) return words_at<4, kAgain>(at_.p, i);
    const auto copy = words_at<2, kAgain>(at_.copy, i);
    const auto correction = words_at<kBytes, kAgain>(at_.p, i);
    return each<N>([&](int k) {
      return k < N / 2 ? copy.at[k] : k - N / 2 < N * kBytes / 4 ? correction.at[k - N / 2] : 0;
    });
  }
  __device__ __forceinline__ First fetch_m(int i) const {
    return {words_at<kBytes>(at_.m, i), kBytes == 1 ? __ldcg(exponent(at_.m_exponents, i)) : 0u};
  }
  __device__ __forceinline__ Second fetch_v(int i) const {
    return {words_at<kBytes>(at_.v, i), kBytes == 1 ? __ldcg(exponent(at_.v_exponents, i)) : 0u};
  }

  __device__ __forceinline__ Run<N> decoded(const Master& p) const {
    if (!is_split()) return each<N>([&](int k) { return __uint_as_float(p.at[k]); });
    const Halves halves{
        each<N / 2>([&](int k) { return p.at[k]; }),
        each<sizeof(Halves::correction) / 4>([&](int k) { return p.at[N / 2 + k]; })};
    return is_fp16() ? halves.template decoded<true>() : halves.template decoded<false>();
  }

  // And its copy.
  __device__ __forceinline__ void put_p(int i, const Run<N>& p) const {
    if (is_split()) {
      const Halves halves = is_fp16() ? Halves::template encoded<true>(p, draws(i))
                                      : Halves::template encoded<false>(p, draws(i));
      store_once(as<unsigned>(at_.copy + 2 * i), halves.copy);
      store_once(as<unsigned>(at_.p + kBytes * i), halves.correction);
      return;
    }
    store_once(as<float>(at_.p) + i, p);
    if (at_.copy && is_fp16()) store_once(as<__half>(at_.copy) + i, convert<__half>(p));
    if (at_.copy && !is_fp16())
      store_once(as<__nv_bfloat16>(at_.copy) + i, convert<__nv_bfloat16>(p));
  }
  // A warp's threads take neighbouring runs, and all whose runs lie within count() call these.
  __device__ __forceinline__ void put_m(int i, const Run<N>& m) const {
    put<First>(at_.m, at_.m_exponents, i, m);
  }
  __device__ __forceinline__ void put_v(int i, const Run<N>& v) const {
    put<Second>(at_.v, at_.v_exponents, i, v);
  }

 private:
  __device__ bool is_split() const { return kBytes < 4 && at_.split; }
  __device__ bool is_fp16() const { return at_.copy_type == Dtype::f16; }
  __device__ Draws draws(int i) const { return {seed_, at_.first + i}; }

  template <int kEach, bool kAgain = false>
  static __device__ __forceinline__ Words<N * kEach / 4> words_at(Address base, unsigned i) {
    const auto* source = as<const unsigned>(base + i * kEach);
    return kAgain ? load_raw<N * kEach / 4>(source) : load_once<N * kEach / 4>(source);
  }

  static __device__ std::uint8_t* exponent(Address base, unsigned i) {
    return as<std::uint8_t>(base) + i / kGroup;
  }

  template <typename Form>
  __device__ __forceinline__ void put(Address codes, Address exponents, unsigned i,
                                      const Run<N>& x) const {
    const unsigned lane = threadIdx.x % 32, lanes = (at_.count - i) / N + lane;
    const Form stored = Form::encoded(x, draws(i), lanes < 32 ? (1u << lanes) - 1 : ~0u);
    store_once(as<unsigned>(codes + i * kBytes), stored.codes);
    if (kBytes == 1 && i % kGroup == 0) __stcg(exponent(exponents, i), stored.exponent);
  }

  const Places at_;
  const unsigned seed_;
};

// Calls `body` with the width as a constant.
template <typename Body>
auto with_width(Width width, Body body) {
  if (width == Width::bf16) return body(std::integral_constant<Width, Width::bf16>{});
  if (width == Width::int8) return body(std::integral_constant<Width, Width::int8>{});
  return body(std::integral_constant<Width, Width::fp32>{});
}

}  // namespace stepgraph
