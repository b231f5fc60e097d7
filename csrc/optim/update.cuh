// What the fused updates share: the formulas, and their work on a thread's run of elements.
//
// Formula (g times the unscale and clip factors)
//   m = b1*m + (1-b1)*g      v = b2*v + (1-b2)*g*g
//   u = (m/(1-b1^t)) / (sqrt(v/(1-b2^t)) + eps) + wd*p
//   p -= rate * u            rate is lr, and for LAMB lr times the trust ratio
//
// Bytes per element (half g, half copy), after the norm's 2
//   fp32 state   28     reads g p m v (14), writes p m v and the copy (14)
//   bf16 state   18     reads g; reads and writes the copy, its correction, m and v (8)
//   int8 state   12.1   likewise, with a byte for each of the last three, and the exponents (5.06)
//
// Invariants
//   - Padding is zero and stays zero, so it adds nothing to a norm.
//   - Sums use a fixed order, no float atomics: reruns match bit for bit.
//   - Products and sums are rounded one by one, as the unfused ops round them. Narrow
//     state would hide that, and has no time for it: there they fuse, and the root is approximate.
//   - A skipped update writes nothing.
//   - No allocation, no host sync: safe to capture in a CUDA graph.
//
// Reference: _ops/optim/rules.py.
#pragma once

#include "optim/state.cuh"

namespace stepgraph {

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

// The same in half the instructions. The root of a subnormal v is 0 here, so eps must cover that.
template <Rule kRule>
__device__ __forceinline__ float quick_direction(const Scalars& s, float g, float p, float& m,
                                                 float& v) {
  g *= s.factor * s.clip;
  if constexpr (kRule == Rule::adam) g += s.decay * p;
  m = s.beta1 * m + s.rest1 * g;
  v = s.beta2 * v + s.rest2 * g * g;
  float root, inverse;
  asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(root) : "f"(v * s.unbias2));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(root + fmaxf(s.eps, 0x1p-63f)));
  const float a = m * s.unbias1 * inverse;
  return kRule == Rule::adam ? a : a + s.decay * p;
}

template <int N>
struct Advanced {
  Run<N> p, u;
};

// The run's p and u. It writes the new m and v if it `commits`. The gradient has no padding.
template <Rule kRule, Width kWidth, int N, typename T>
__device__ __forceinline__ Advanced<N> advance(const Scalars& s, const State<kWidth, N>& state,
                                               const T* gradient, int count, int i,
                                               bool commits = true) {
  constexpr bool kSgd = kRule == Rule::sgd;
  const bool has_m = !kSgd || state.has_m();
  const auto stored_p = state.template fetch_p<kRule == Rule::lamb>(i);
  const auto stored_m = has_m ? state.fetch_m(i) : decltype(state.fetch_m(i)){};
  const auto stored_v = kSgd ? decltype(state.fetch_v(i)){} : state.fetch_v(i);
  const Run<N> g = fits<N>(gradient, i, count) ? convert<float>(load_once<N>(gradient + i))
                                               : load_singly<N>(gradient, i, count);
  Run<N> p = state.decoded(stored_p), m = stored_m.decoded(), v = stored_v.decoded();
  const Run<N> u = each<N>([&](int k) {
    return kWidth == Width::fp32 ? direction<kRule>(s, g.at[k], p.at[k], m.at[k], v.at[k])
                                 : quick_direction<kRule>(s, g.at[k], p.at[k], m.at[k], v.at[k]);
  });
  if (commits && has_m) state.put_m(i, m);
  if (commits && !kSgd) state.put_v(i, v);
  return {p, u};
}

template <int N>
__device__ __forceinline__ Run<N> descended(const Run<N>& p, const Run<N>& u, float rate) {
  return each<N>([&](int k) { return mul_add(-rate, u.at[k], p.at[k]); });
}

// The whole update of a chunk whose rate is known, by a block of kThreads.
template <Rule kRule, Width kWidth>
__device__ __forceinline__ void update_chunk(const DeviceTable& table, const Chunk& chunk,
                                             const Scalars& s, float rate) {
  constexpr int kRun = kWidth == Width::fp32 ? 4 : 8;
  const State<kWidth, kRun> state({table.segments[chunk.segment_index], chunk}, s.seed);
  with_gradient(table, chunk, [&](auto gradient) {
    if constexpr (kWidth == Width::int8) {  // its threads compute too long to keep memory busy
      state.prefetch();
      prefetch(reinterpret_cast<Address>(gradient), chunk.count * sizeof(*gradient));
    }
#pragma unroll 1
    for (int i = threadIdx.x * kRun; i < state.count(); i += kThreads * kRun) {
      const auto [p, u] = advance<kRule>(s, state, gradient, chunk.count, i);
      state.put_p(i, descended(p, u, rate));
    }
  });
}

// The first pass of lamb.cu.
void launch_lamb(DeviceTable table, Norms* shared_norms, Address stream);

}  // namespace stepgraph
