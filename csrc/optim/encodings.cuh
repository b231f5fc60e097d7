// The forms of a master and of the moments in memory, for a thread's run of N elements.
//
// With a byte for each, an update is bound by instructions as much as by memory. So stored values
// stay packed in words, and each is moved to or from its place by one permutation of bytes.
//
// Reference: _ir/state/encodings.py, which explains the forms, and _ops/optim/small_state.py.
#pragma once

#include "optim/segments.cuh"

namespace stepgraph {

constexpr int kGroup = 32;  // elements that share an exponent

template <int N>
using Run = Pack<float, N>;
template <int N>
using Words = Pack<unsigned, N>;

// 32 random bits for each element of a run.
class Draws {
 public:
  static __device__ unsigned seed_for(std::int64_t step) {
    unsigned x = static_cast<unsigned>(step + 1);
    x = (x ^ x >> 16) * 0x45d9f3bu;
    x = (x ^ x >> 16) * 0x45d9f3bu;
    return x ^ x >> 16;
  }

  __device__ Draws(unsigned seed, unsigned place) : first_(seed + place * kStride) {}
  __device__ unsigned operator[](int k) const { return first_ + k * kStride; }

 private:
  static constexpr unsigned kStride = 0x61c88647u;
  unsigned first_;
};

// Each hex digit of `order` picks a byte of a (0 to 3) or b (4 to 7); 8 more repeats its sign.
__device__ __forceinline__ unsigned permuted(unsigned a, unsigned b, unsigned order) {
  unsigned word;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(a), "r"(b), "r"(order));
  return word;
}

// Element k of packed integers of kBytes each, with its sign extended.
template <int kBytes, int N>
__device__ __forceinline__ int element(const Words<N>& packed, int k) {
  const unsigned first = k * kBytes % 4;
  return permuted(packed.at[k * kBytes / 4], 0, (kBytes == 1 ? 0x8880 : 0x9910) + first * 0x1111);
}

// Element k of packed halves, as the upper half of a word.
template <int N>
__device__ __forceinline__ unsigned raised(const Words<N>& packed, int k) {
  return k % 2 ? packed.at[k / 2] & 0xffff0000u : packed.at[k / 2] << 16;
}

// Packs kBytes of each word, from its byte kFirst on.
template <int kBytes, int kFirst, int N>
__device__ __forceinline__ Words<N * kBytes / 4> packed(const Words<N>& x) {
  Words<N * kBytes / 4> words;
  const auto two = [&](int k) {
    return permuted(x.at[k], x.at[k + 1], (kBytes == 1 ? 0x4040 : 0x5410) + kFirst * 0x1111);
  };
#pragma unroll
  for (int k = 0; k < N * kBytes / 4; ++k)
    words.at[k] = kBytes == 1 ? permuted(two(4 * k), two(4 * k + 2), 0x5410) : two(2 * k);
  return words;
}

// The run, or words, whose element k is `of(k)`.
template <int N, typename Of>
__device__ __forceinline__ auto each(Of of) {
  Pack<decltype(of(0)), N> all;
#pragma unroll
  for (int k = 0; k < N; ++k) all.at[k] = of(k);
  return all;
}

// A moment. Only int8 has an exponent, and only there does it matter whether it is `kSigned`.
template <Width kWidth, bool kSigned, int N>
struct Moment {
  static constexpr int kBytes = bytes_of(kWidth);
  Words<N * kBytes / 4> codes;
  unsigned exponent;

  __device__ __forceinline__ Run<N> decoded() const {
    return each<N>([&](int k) {
      if constexpr (kBytes == 4) return __uint_as_float(codes.at[k]);
      if constexpr (kBytes == 2) return __uint_as_float(raised(codes, k));
      const unsigned low = exponent << 23, sizes = codes.at[k / 4] & (kSigned ? 0x7f7f7f7fu : ~0u);
      const float z = __uint_as_float(low + (permuted(sizes, 0, 0x4440 + k % 4) << 19));
      const float x = fminf(0.5f * z, z - __uint_as_float(low));
      return kSigned ? copysignf(x, __int_as_float(element<1>(codes, k))) : x;
    });
  }

  // A group is the runs of neighbouring threads. `lanes` are all that call it.
  static __device__ __forceinline__ Moment encoded(const Run<N>& x, Draws draws, unsigned lanes) {
    const auto bits = each<N>([&](int k) { return __float_as_uint(x.at[k]); });
    if constexpr (kBytes == 4) {
      return {bits};
    } else if constexpr (kBytes == 2) {
      return {packed<2, 2>(each<N>([&](int k) { return bits.at[k] + (draws[k] >> 16); }))};
    } else {
      float top = fabsf(x.at[0]);
#pragma unroll
      for (int k = 1; k < N; ++k) top = fmaxf(top, fabsf(x.at[k]));
#pragma unroll
      for (int step = 1; step < kGroup / N; step *= 2)
        top = fmaxf(top, __shfl_xor_sync(lanes, top, step));
      const int highest = (__float_as_uint(2 * top) + ((1 << 19) - 1)) >> 23;
      const unsigned exponent = max(highest - (kSigned ? 7 : 15), 0), low = exponent << 23;
      auto codes = packed<1, 3>(each<N>([&](int k) {
        float z = fabsf(x.at[k]) + fmaxf(fabsf(x.at[k]), __uint_as_float(low));
        if (!kSigned && x.at[k] != 0) z = fmaxf(z, __uint_as_float(low + (1 << 19)));
        return __float_as_uint(z) * 32 + ((draws[k] >> 8) - low * 32);
      }));
      const auto signs = packed<1, 3>(bits);
#pragma unroll
      for (int k = 0; k < N / 4; ++k) codes.at[k] |= kSigned ? signs.at[k] & 0x80808080u : 0;
      return {codes, exponent};
    }
  }
};

// A master as its copy, in fp16 or bf16, and a correction of kBytes.
template <int kBytes, int N>
struct Split {
  Words<N / 2> copy;
  Words<N * kBytes / 4> correction;

  template <bool kFp16>
  __device__ __forceinline__ Run<N> decoded() const {
    return each<N>([&](int k) {
      const unsigned word =
          raised(copy, k) + element<kBytes>(correction, k) * (kBytes == 1 ? 257 : 1);
      if constexpr (!kFp16) return __uint_as_float(word);
      const float size = __uint_as_float(((word & 0x7fffffffu) + 7) >> 3) * 0x1p112f;
      return copysignf(size, __uint_as_float(word));
    });
  }

  template <bool kFp16>
  static __device__ __forceinline__ Split encoded(Run<N> x, Draws draws) {
    constexpr unsigned kStep = kFp16 ? 32 : 257;
    const auto aligned = each<N>([&](int k) {
      // With a plain product, ptxas 13.0 folds the shift below into it, and gets zero.
      const float value = kFp16 ? __fmul_rn(x.at[k], 0x1p-112f) : x.at[k];
      unsigned bits = __float_as_uint(value);
      if constexpr (kBytes == 1) {
        if (fabsf(value) > __uint_as_float(kStep / 2) && isfinite(value))
          bits += __umulhi(draws[k], kStep) - kStep / 2;
        x.at[k] = kFp16 ? __uint_as_float(bits) * 0x1p112f : __uint_as_float(bits);
      }
      return bits;
    });
    const auto copy = each<N / 2>([&](int k) {
      const float2 two{x.at[2 * k], x.at[2 * k + 1]};
      const __half2 as_fp16 = __float22half2_rn(two);
      const __nv_bfloat162 as_bf16 = __float22bfloat162_rn(two);
      unsigned pair;
      kFp16 ? memcpy(&pair, &as_fp16, sizeof(pair)) : memcpy(&pair, &as_bf16, sizeof(pair));
      return pair;
    });
    const auto offsets = each<N>([&](int k) {
      const int above = kFp16 ? (aligned.at[k] << 3) - (raised(copy, k) & 0x7fffffffu)
                              : aligned.at[k] - raised(copy, k);
      const unsigned offset = min(above, 32767);  // one more is a tie that was rounded down
      return kBytes == 1 ? offset * 255 + 32768 : offset;
    });
    return {copy, packed<kBytes, kBytes == 1 ? 2 : 0>(offsets)};
  }
};

}  // namespace stepgraph
