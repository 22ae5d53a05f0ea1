// AdamW's update and the gradient norm's sum of squares. The update is bitwise equal to kernels/cpu/elementwise.cpp's.
#include "common.cuh"

// Sums the squares in fp64. Each block writes one partial sum.
template <class T>
__device__ inline void sums_of_squares(const typename T::Stored* x, double* sums, long long count) {
  double sum = 0;
  for_each_vector(count, [&](long long at, int left) {
    float values[VEC];
    load<T>(x + at, left, values);
#pragma unroll
    for (int i = 0; i < VEC; ++i) sum += (double)values[i] * values[i];
  });
  sum = block_reduce(sum, [](double a, double b) { return a + b; });
  if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

// The 16 signed bits that rounding took off a bf16 weight, carried in a float's bits.
struct Remainder {
  using Stored = unsigned short;
  __device__ static float widen(Stored bits) { return __uint_as_float((int)(short)bits); }
  __device__ static Stored narrow(float value) { return __float_as_uint(value); }
};

// The fields of `_Settings` in nemo_rl_lite/ops/adamw.py, in the same order.
struct Settings {
  float gradient_scale, kept, fresh, beta2, fresh2, step_size, correction, eps;
};

// Applies one update, and adds the number of stored weights that changed to `changed`. Only bf16 has remainders.
template <class T, class S = typename T::Stored>
__device__ inline void adamw(S* weight, unsigned short* remainder, const S* gradient, float* mean, float* mean_square,
                             unsigned long long* changed, long long count, Settings s) {
  constexpr bool IS_SPLIT = sizeof(S) == 2;
  unsigned moved = 0;
  for_each_vector(count, [&](long long at, int left) {
    float ws[VEC], rs[VEC] = {}, gs[VEC], ms[VEC], vs[VEC];
    load<T>(weight + at, left, ws);
    if (IS_SPLIT) load<Remainder>(remainder + at, left, rs);
    load<T>(gradient + at, left, gs);
    load<Float32>(mean + at, left, ms);
    load<Float32>(mean_square + at, left, vs);
#pragma unroll
    for (int i = 0; i < VEC; ++i) {
      float g = __fmul_rn(gs[i], s.gradient_scale), before = ws[i];
      ms[i] = __fmaf_rn(s.fresh, __fsub_rn(g, ms[i]), ms[i]);
      vs[i] = __fmaf_rn(__fmul_rn(s.fresh2, g), g, __fmul_rn(vs[i], s.beta2));
      float spread = __fadd_rn(__fdiv_rn(__fsqrt_rn(vs[i]), s.correction), s.eps);
      float exact = __uint_as_float(__float_as_uint(before) + __float_as_uint(rs[i]));
      ws[i] = __fsub_rn(__fmul_rn(exact, s.kept), __fdiv_rn(__fmul_rn(s.step_size, ms[i]), spread));
      if (IS_SPLIT) {  // ties go away from zero, so that the remainder always fits
        unsigned bits = __float_as_uint(ws[i]), nearest = (bits + 0x8000) & 0xFFFF0000;
        ws[i] = __uint_as_float(nearest);
        rs[i] = __uint_as_float(bits - nearest);
      }
      moved += i < left && ws[i] != before;
    }
    store<T>(weight + at, left, ws);
    if (IS_SPLIT) store<Remainder>(remainder + at, left, rs);
    store<Float32>(mean + at, left, ms);
    store<Float32>(mean_square + at, left, vs);
  });
  moved = block_reduce(moved, [](unsigned a, unsigned b) { return a + b; });
  if (threadIdx.x == 0 && moved) atomicAdd(changed, (unsigned long long)moved);
}

#define KERNELS_FOR(T, NAME)                                                                                       \
  KERNEL sums_of_squares_##NAME(const T::Stored* x, double* sums, long long count) {                               \
    sums_of_squares<T>(x, sums, count);                                                                            \
  }                                                                                                                \
  KERNEL adamw_##NAME(T::Stored* weight, unsigned short* remainder, const T::Stored* gradient, float* mean,        \
                      float* mean_square, unsigned long long* changed, long long count, float gradient_scale,      \
                      float kept, float fresh, float beta2, float fresh2, float step_size, float correction,       \
                      float eps) {                                                                                 \
    Settings settings{gradient_scale, kept, fresh, beta2, fresh2, step_size, correction, eps};                     \
    adamw<T>(weight, remainder, gradient, mean, mean_square, changed, count, settings);                            \
  }

KERNELS_FOR(Float32, float32)
KERNELS_FOR(BFloat16, bfloat16)
