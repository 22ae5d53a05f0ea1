// Deterministic RMSNorm. Bitwise equal to nemo_rl_lite/ops/rms_norm/pytorch.py.
//
// The weight's gradient is summed in a fixed order: tokens are added in order in tiles of 32, and so are the tiles'
// sums, until one sum is left.
#include "norm.cuh"

constexpr int TILE = 32;

template <class T, class S = typename T::Stored>
__device__ inline void forward(const S* x, const S* weight, S* y, float* rstds, long long rows, int hidden,
                               int row_threads, float eps, int unit_offset, int round_first) {
  rms_norm<T>(x, weight, rstds, rows, hidden, row_threads, eps, unit_offset, round_first,
              [&](long long offset, int left, float (&values)[VEC]) { store<T>(y + offset, left, values); });
}

// With n = x * rstd and g = dy * scale:  dx = (g - n * mean(g * n)) * rstd
template <class T, class S = typename T::Stored>
__device__ inline void input_grad(const S* dy, const S* x, const S* weight, const float* rstds, S* dx, long long rows,
                                  int hidden, int row_threads, int unit_offset) {
  Row row(rows, hidden, row_threads);
  float rstd = row.width ? rstds[row.index] : 0.0f;
  float lanes[VEC] = {}, gs[VEC], ns[VEC], ws[VEC];
  auto load_terms = [&](int at) {
    load<T>(dy + row.offset + at, hidden - at, gs);
    load<T>(x + row.offset + at, hidden - at, ns);
    load<T>(weight + at, hidden - at, ws);
#pragma unroll
    for (int i = 0; i < VEC; ++i) {
      gs[i] = __fmul_rn(gs[i], scale_of(ws[i], unit_offset));
      ns[i] = __fmul_rn(ns[i], rstd);
    }
  };
  for (int at = row.first; at < row.width; at += row.stride) {
    load_terms(at);
#pragma unroll
    for (int i = 0; i < VEC; ++i) lanes[i] = __fadd_rn(lanes[i], __fmul_rn(gs[i], ns[i]));
  }
  float mean = __fdiv_rn(row.sum(lanes), (float)hidden);

  for (int at = row.first; at < row.width; at += row.stride) {
    load_terms(at);
#pragma unroll
    for (int i = 0; i < VEC; ++i) gs[i] = __fmul_rn(__fsub_rn(gs[i], __fmul_rn(ns[i], mean)), rstd);
    store<T>(dx + row.offset + at, hidden - at, gs);
  }
}

// Sums `term` over each tile of rows. A thread owns VEC columns of one tile, so no atomics are needed.
template <class Term>
__device__ inline void sum_tiles(float* sums, long long rows, int hidden, Term term) {
  int vectors = (hidden + VEC - 1) / VEC;
  long long thread = (long long)blockIdx.x * BLOCK + threadIdx.x, tile = thread / vectors;
  int at = thread % vectors * VEC;
  if (tile * TILE >= rows) return;
  float totals[VEC] = {}, terms[VEC];
  for (long long row = tile * TILE; row < rows && row < (tile + 1) * TILE; ++row) {
    term(row, at, terms);
#pragma unroll
    for (int i = 0; i < VEC; ++i) totals[i] = __fadd_rn(totals[i], terms[i]);
  }
  store<Float32>(sums + tile * hidden + at, hidden - at, totals);
}

template <class T, class S = typename T::Stored>
__device__ inline void weight_grad(const S* dy, const S* x, const float* rstds, float* sums, long long rows, int hidden,
                                   int round_first) {
  sum_tiles(sums, rows, hidden, [&](long long row, int at, float (&terms)[VEC]) {
    float xs[VEC], rstd = rstds[row];
    load<T>(dy + row * hidden + at, hidden - at, terms);
    load<T>(x + row * hidden + at, hidden - at, xs);
#pragma unroll
    for (int i = 0; i < VEC; ++i) terms[i] = __fmul_rn(terms[i], normalize<T>(xs[i], rstd, round_first));
  });
}

KERNEL fold_rows(const float* from, float* sums, long long rows, int hidden) {
  sum_tiles(sums, rows, hidden, [&](long long row, int at, float (&terms)[VEC]) {
    load<Float32>(from + row * hidden + at, hidden - at, terms);
  });
}

#define KERNELS_FOR(T, NAME)                                                                                         \
  KERNEL forward_##NAME(const T::Stored* x, const T::Stored* weight, T::Stored* y, float* rstds, long long rows,     \
                        int hidden, int row_threads, float eps, int unit_offset, int round_first) {                  \
    forward<T>(x, weight, y, rstds, rows, hidden, row_threads, eps, unit_offset, round_first);                       \
  }                                                                                                                  \
  KERNEL input_grad_##NAME(const T::Stored* dy, const T::Stored* x, const T::Stored* weight, const float* rstds,     \
                           T::Stored* dx, long long rows, int hidden, int row_threads, int unit_offset) {            \
    input_grad<T>(dy, x, weight, rstds, dx, rows, hidden, row_threads, unit_offset);                                 \
  }                                                                                                                  \
  KERNEL weight_grad_##NAME(const T::Stored* dy, const T::Stored* x, const float* rstds, float* sums, long long rows, \
                            int hidden, int round_first) {                                                           \
    weight_grad<T>(dy, x, rstds, sums, rows, hidden, round_first);                                                   \
  }

KERNELS_FOR(Float32, float32)
KERNELS_FOR(BFloat16, bfloat16)
KERNELS_FOR(Float16, float16)
