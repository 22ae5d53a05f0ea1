// Fused SwiGLU and RoPE, each one pass through memory. Their forwards round where the unfused PyTorch operations do.
#include "common.cuh"

template <class T, class S = typename T::Stored>
__device__ inline void swiglu(const S* gate, const S* up, S* y, long long count) {
  for_each_vector(count, [&](long long at, int left) {
    float gs[VEC], us[VEC];
    load<T>(gate + at, left, gs);
    load<T>(up + at, left, us);
#pragma unroll
    for (int i = 0; i < VEC; ++i) us[i] *= rounded<T>(gs[i] / (1.0f + expf(-gs[i])));
    store<T>(y + at, left, us);
  });
}

template <class T, class S = typename T::Stored>
__device__ inline void swiglu_backward(const S* gate, const S* up, const S* dy, S* d_gate, S* d_up, long long count) {
  for_each_vector(count, [&](long long at, int left) {
    float gs[VEC], us[VEC], ds[VEC];
    load<T>(gate + at, left, gs);
    load<T>(up + at, left, us);
    load<T>(dy + at, left, ds);
#pragma unroll
    for (int i = 0; i < VEC; ++i) {
      float sigmoid = 1.0f / (1.0f + expf(-gs[i]));
      us[i] *= ds[i] * sigmoid * (1.0f + gs[i] * (1.0f - sigmoid));
      ds[i] *= gs[i] * sigmoid;
    }
    store<T>(d_gate + at, left, us);
    store<T>(d_up + at, left, ds);
  });
}

// Applies RoPE, or with `backward` its transpose. A thread rotates VEC pairs of one head.
// x: [tokens, heads, head_dim]. cos, sin: [tokens, head_dim]. `rows` counts the tokens, and `half` is head_dim / 2.
template <class T, class Angle, class S = typename T::Stored, class A = typename Angle::Stored>
__device__ inline void rope(const S* x, const A* cos, const A* sin, S* y, int rows, int heads, int half, int backward) {
  int vectors = (half + VEC - 1) / VEC;
  long long thread = (long long)blockIdx.x * BLOCK + threadIdx.x, head = thread / vectors, row = head / heads;
  if (row >= rows) return;
  int at = thread % vectors * VEC, left = half - at;
  float xs[2][VEC];
#pragma unroll
  for (int side = 0; side < 2; ++side) load<T>(x + (2 * head + side) * half + at, left, xs[side]);
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    float cs[VEC], ss[VEC], sign = side == backward ? -1.0f : 1.0f;
    load<Angle>(cos + (2 * row + side) * half + at, left, cs);
    load<Angle>(sin + (2 * row + (side ^ backward)) * half + at, left, ss);
#pragma unroll
    for (int i = 0; i < VEC; ++i)
      cs[i] = __fadd_rn(rounded<Angle>(__fmul_rn(xs[side][i], cs[i])), rounded<Angle>(__fmul_rn(sign * xs[1 - side][i], ss[i])));
    store<T>(y + (2 * head + side) * half + at, left, cs);
  }
}

#define SWIGLU_FOR(T, NAME)                                                                                     \
  KERNEL swiglu_##NAME(const T::Stored* gate, const T::Stored* up, T::Stored* y, long long count) {             \
    swiglu<T>(gate, up, y, count);                                                                              \
  }                                                                                                             \
  KERNEL swiglu_backward_##NAME(const T::Stored* gate, const T::Stored* up, const T::Stored* dy,                \
                                T::Stored* d_gate, T::Stored* d_up, long long count) {                          \
    swiglu_backward<T>(gate, up, dy, d_gate, d_up, count);                                                      \
  }

#define ROPE_FOR(T, ANGLE, NAME)                                                                                \
  KERNEL rope_##NAME(const T::Stored* x, const ANGLE::Stored* cos, const ANGLE::Stored* sin, T::Stored* y,      \
                     int rows, int heads, int half, int backward) {                                             \
    rope<T, ANGLE>(x, cos, sin, y, rows, heads, half, backward);                                                \
  }

SWIGLU_FOR(Float32, float32)
SWIGLU_FOR(BFloat16, bfloat16)
ROPE_FOR(Float32, Float32, float32_float32)
ROPE_FOR(BFloat16, BFloat16, bfloat16_bfloat16)
ROPE_FOR(BFloat16, Float32, bfloat16_float32)
