// What the fused updates share: the formulas, and the way to a chunk's state.
//
// Formula (g times the unscale and clip factors)
//   m = b1*m + (1-b1)*g      v = b2*v + (1-b2)*g*g
//   u = (m/(1-b1^t)) / (sqrt(v/(1-b2^t)) + eps) + wd*p
//   p -= rate * u            rate is lr, and for LAMB lr times the trust ratio
//
// Bytes per element (half g, fp32 state, half copy): 28, after the norm's 2
//   reads g p m v (14), writes p m v and the copy (14)
//
// Invariants
//   - Padding is zero and stays zero, so it adds nothing to a norm.
//   - Sums use a fixed order, no float atomics: reruns match bit for bit.
//   - Products and sums are rounded one by one, as the unfused ops round them.
//   - A skipped update writes nothing.
//   - No allocation, no host sync: safe to capture in a CUDA graph.
//
// Reference: _ops/optim/rules.py.
#pragma once

#include "optim/segments.cuh"

namespace stepgraph {

// For what passes through once. Marking it so leaves L2 to p, which LAMB reads again.
template <typename T>
__device__ __forceinline__ Quad load_once(const T* source) {
  using Raw = std::conditional_t<sizeof(T) == 4, float4, float2>;
  const Raw raw = __ldcs(reinterpret_cast<const Raw*>(source));
  return convert<float>(reinterpret_cast<const Pack<T, 4>&>(raw));
}

template <typename T>
__device__ __forceinline__ void store_once(T* target, const Quad& values) {
  using Raw = std::conditional_t<sizeof(T) == 4, float4, float2>;
  const Pack<T, 4> narrow = convert<T>(values);
  __stcs(reinterpret_cast<Raw*>(target), reinterpret_cast<const Raw&>(narrow));
}

__device__ __forceinline__ float mul_add(float a, float b, float c) {
  return __fadd_rn(__fmul_rn(a, b), c);
}

__device__ __forceinline__ float adam_direction(const Scalars& s, float m, float v) {
  const float denominator = __fadd_rn(__fsqrt_rn(__fmul_rn(v, s.unbias2)), s.eps);
  return __fdiv_rn(__fmul_rn(m, s.unbias1), denominator);
}

// Advances one element's moments and returns u.
template <Rule kRule>
__device__ __forceinline__ float direction(const Scalars& s, float g, float p, float& m, float& v) {
  g = __fmul_rn(__fmul_rn(g, s.factor), s.clip);
  if constexpr (kRule == Rule::adam || kRule == Rule::sgd) g = mul_add(s.decay, p, g);
  if constexpr (kRule == Rule::sgd) {
    m = mul_add(s.beta1, m, g);
    return s.nesterov ? mul_add(s.beta1, m, g) : m;
  }
  m = mul_add(s.beta1, m, __fmul_rn(s.rest1, g));
  v = mul_add(s.beta2, v, __fmul_rn(s.rest2, __fmul_rn(g, g)));
  const float a = adam_direction(s, m, v);
  return kRule == Rule::adam ? a : mul_add(s.decay, p, a);
}

struct Operands {
  Quad g, p, m, v;
};

// One chunk's state.
struct State {
  float *p, *m, *v;
  Address copy;
  Dtype copy_type;

  State() = default;
  __device__ State(const Segment& segment, const Chunk& chunk)
      : p(as<float>(segment.master) + chunk.start),
        m(segment.m ? as<float>(segment.m) + chunk.start : nullptr),
        v(as<float>(segment.v) + chunk.start),
        copy(segment.copy ? segment.copy + chunk.start * sizeof(__half) : 0),
        copy_type(segment.copy_type) {}

  template <Rule kRule, typename T>
  __device__ __forceinline__ Operands read(const T* gradient, int i, int count) const {
    constexpr bool kSgd = kRule == Rule::sgd;
    Operands x;
    x.p = load<4>(p + i);
    x.m = kSgd && !m ? Quad{} : load_once(m + i);
    x.v = kSgd ? Quad{} : load_once(v + i);
    x.g =
        fits<4>(gradient, i, count) ? load_once(gradient + i) : load_singly<4>(gradient, i, count);
    return x;
  }

  // Writes m and v at i, and returns u.
  template <Rule kRule>
  __device__ __forceinline__ Quad advance(const Scalars& s, int i, Operands x) const {
    constexpr bool kSgd = kRule == Rule::sgd;
    Quad u;
#pragma unroll
    for (int k = 0; k < 4; ++k)
      u.at[k] = direction<kRule>(s, x.g.at[k], x.p.at[k], x.m.at[k], x.v.at[k]);
    if (!kSgd || m) store_once(m + i, x.m);
    if (!kSgd) store_once(v + i, x.v);
    return u;
  }

  // Writes p and its copy at i.
  __device__ __forceinline__ void apply(int i, Quad p4, const Quad& u, float rate) const {
#pragma unroll
    for (int k = 0; k < 4; ++k) p4.at[k] = mul_add(-rate, u.at[k], p4.at[k]);
    store_once(p + i, p4);
    if (copy && copy_type == Dtype::f16) store_once(as<__half>(copy) + i, p4);
    if (copy && copy_type == Dtype::bf16) store_once(as<__nv_bfloat16>(copy) + i, p4);
  }
};

// The first pass of lamb.cu.
void launch_lamb(DeviceTable table, Norms* shared_norms, Address stream);

}  // namespace stepgraph
