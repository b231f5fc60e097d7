// The activation functions, each with its derivative.
#pragma once

#include "common/common.cuh"
#include "common/matrix.h"

namespace stepgraph {

// The hardware's approximations, without the extra steps that keep subnormal numbers.
__device__ __forceinline__ float fast_exp(float x) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.44269504f));
  return x;
}

__device__ __forceinline__ float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

struct Activated {
  float value, slope;
};

// Half precision gets the hardware's approximations, whose error is far below its own rounding.
template <Activation kKind, bool kExact>
__device__ __forceinline__ Activated activate(float x) {
  auto exponential = [](float v) { return kExact ? expf(v) : fast_exp(v); };
  auto reciprocal = [](float v) { return kExact ? 1 / v : fast_reciprocal(v); };
  if constexpr (kKind == Activation::relu) {
    return {x < 0 ? 0 : x, x > 0 ? 1.f : 0.f};
  } else if constexpr (kKind == Activation::squared_relu) {
    const float positive = x < 0 ? 0 : x;
    return {positive * positive, 2 * positive};
  } else if constexpr (kKind == Activation::gelu) {
    const float bell = exponential(-0.5f * x * x);
    float below;  // the normal distribution's mass below x
    if constexpr (kExact) {
      below = 0.5f * erfcf(-x * 0.70710678f);
    } else {  // Abramowitz and Stegun 26.2.17, within 7.5e-8
      const float t = reciprocal(1 + 0.2316419f * fabsf(x));
      const float tail =
          bell * t *
          (0.127414796f +
           t * (-0.142248368f + t * (0.710706871f + t * (-0.726576013f + t * 0.530702714f))));
      below = x < 0 ? tail : 1 - tail;
    }
    return {x * below, below + 0.39894228f * x * bell};
  } else {  // x * sigmoid(z): GELU's 0.5 * (1 + tanh(u)) is sigmoid(2u)
    constexpr bool kLinear = kKind != Activation::gelu_tanh;
    constexpr float kSteepness = kKind == Activation::quick_gelu ? 1.702f : 1;
    const float z = kLinear ? kSteepness * x : x * (1.59576912f + 0.0713548163f * x * x);
    const float dz = kLinear ? kSteepness : 1.59576912f + 0.214064449f * x * x;
    const float gate = reciprocal(1 + exponential(-z));
    return {x * gate, gate + x * gate * (1 - gate) * dz};
  }
}

// Calls `body` with the kind as an integral constant.
#pragma nv_exec_check_disable
template <typename Body>
__host__ __device__ __forceinline__ void with_activation(Activation kind, Body body) {
  using A = Activation;
  switch (kind) {
    case A::gelu: return body(std::integral_constant<A, A::gelu>{});
    case A::gelu_tanh: return body(std::integral_constant<A, A::gelu_tanh>{});
    case A::quick_gelu: return body(std::integral_constant<A, A::quick_gelu>{});
    case A::relu: return body(std::integral_constant<A, A::relu>{});
    case A::silu: return body(std::integral_constant<A, A::silu>{});
    case A::squared_relu: return body(std::integral_constant<A, A::squared_relu>{});
  }
}

}  // namespace stepgraph
