// RMSNorm and LayerNorm that also cast their result to E4M3.
// Bitwise equal to nemo_rl_lite/ops/norm_fp8/pytorch.py.
#include "fp8.cuh"
#include "norm.cuh"

// Writes a norm's results both as T and as E4M3.
template <class T>
struct Quantizer {
  typename T::Stored* y;
  unsigned char* data;
  float scale;
  Tally tally;

  __device__ void operator()(long long offset, int left, float (&values)[VEC]) {
    store<T>(y + offset, left, values);
#pragma unroll
    for (int i = 0; i < VEC; ++i) values[i] = i < left ? rounded<T>(values[i]) : 0.0f;  // cast y as it was stored
    store_codes(data + offset, left, tally.cast<E4M3>(values, scale));
  }
};

// Computes LayerNorm, and passes each vector of results to emit(offset, left, values). `bias` may be null.
template <class T, class Emit, class S = typename T::Stored>
__device__ inline void layer_norm(const S* x, const S* weight, const S* bias, float* means, float* rstds,
                                  long long rows, int hidden, int row_threads, float eps, Emit&& emit) {
  Row row(rows, hidden, row_threads);
  float sums[VEC] = {}, squares[VEC] = {}, xs[VEC], ws[VEC];
  for (int at = row.first; at < row.width; at += row.stride) {
    load<T>(x + row.offset + at, hidden - at, xs);
#pragma unroll
    for (int i = 0; i < VEC; ++i) sums[i] = __fadd_rn(sums[i], __fmul_rn(xs[i], 0x1p-32f));  // so no sum overflows
  }
  float mean = __fmul_rn(__fdiv_rn(row.sum(sums), (float)hidden), 0x1p32f);
  __syncthreads();  // between two sums

  for (int at = row.first; at < row.width; at += row.stride) {
    load<T>(x + row.offset + at, hidden - at, xs);
#pragma unroll
    for (int i = 0; i < VEC; ++i) {
      float centered = i < hidden - at ? __fsub_rn(xs[i], mean) : 0.0f;
      squares[i] = __fadd_rn(squares[i], __fmul_rn(centered, centered));
    }
  }
  float rstd = rstd_of(row.sum(squares), hidden, eps);
  if (row.width && row.first == 0) means[row.index] = mean, rstds[row.index] = rstd;

  for (int at = row.first; at < row.width; at += row.stride) {
    load<T>(x + row.offset + at, hidden - at, xs);
    load<T>(weight + at, hidden - at, ws);
#pragma unroll
    for (int i = 0; i < VEC; ++i)  // if the variance overflows, x - mean may too, and inf * 0 is NaN
      xs[i] = __fmul_rn(rstd == 0 ? 0.0f : __fmul_rn(__fsub_rn(xs[i], mean), rstd), ws[i]);
    if (bias) {
      load<T>(bias + at, hidden - at, ws);
#pragma unroll
      for (int i = 0; i < VEC; ++i) xs[i] = __fadd_rn(xs[i], ws[i]);
    }
    emit(row.offset + at, hidden - at, xs);
  }
}

#define KERNELS_FOR(T, NAME)                                                                                         \
  KERNEL rms_norm_fp8_##NAME(const T::Stored* x, const float* scale, T::Stored* y, unsigned char* data,              \
                             unsigned* amax_bits, unsigned long long* workspace, long long rows, int hidden,         \
                             int row_threads, const T::Stored* weight, float* rstds, float eps, int unit_offset,     \
                             int round_first) {                                                                      \
    Quantizer<T> quantizer{y, data, *scale, {}};                                                                     \
    rms_norm<T>(x, weight, rstds, rows, hidden, row_threads, eps, unit_offset, round_first, quantizer);              \
    quantizer.tally.publish(amax_bits, workspace);                                                                   \
  }                                                                                                                  \
  KERNEL layer_norm_fp8_##NAME(const T::Stored* x, const float* scale, T::Stored* y, unsigned char* data,            \
                               unsigned* amax_bits, unsigned long long* workspace, long long rows, int hidden,       \
                               int row_threads, const T::Stored* weight, const T::Stored* bias, float* means,        \
                               float* rstds, float eps) {                                                            \
    Quantizer<T> quantizer{y, data, *scale, {}};                                                                     \
    layer_norm<T>(x, weight, bias, means, rstds, rows, hidden, row_threads, eps, quantizer);                         \
    quantizer.tally.publish(amax_bits, workspace);                                                                   \
  }

KERNELS_FOR(Float32, float32)
KERNELS_FOR(BFloat16, bfloat16)
KERNELS_FOR(Float16, float16)
