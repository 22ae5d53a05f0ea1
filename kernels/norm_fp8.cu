// RMSNorm and LayerNorm that also cast their result to E4M3, find its amax and count what the cast loses.
// nemo_rl_lite/ops/norm_fp8_torch.py gives the same bits on a CPU.
//
// Blocks combine their findings with integer atomics, whose order changes no result.
#include "norm.cuh"

constexpr unsigned MAGNITUDE = 0x7FFFFFFF;  // without the sign, floats order as their bits do, with NaN on top
constexpr unsigned E4M3_MAX = 0x43E00000;   // 448
constexpr unsigned E4M3_TINY = 0x3C800000;  // 2^-6, the least normal value
constexpr unsigned INFINITE = 0x7F800000;

// To nearest, ties to even, saturating. In integer arithmetic, since sm_80 has no such instruction.
__device__ inline unsigned to_e4m3(float value) {
  unsigned bits = __float_as_uint(value), sign = bits >> 24 & 0x80;
  if (value != value) return sign | 0x7F;
  unsigned size = min(bits & MAGNITUDE, E4M3_MAX);
  // Floats next to 2^14 lie 2^-9 apart, as E4M3's subnormals do, so the addition rounds.
  if (size < E4M3_TINY) return sign | (__float_as_uint(__fadd_rn(__uint_as_float(size), 0x1p14f)) & 0xF);
  return sign | (size - ((127 - 7) << 23) + 0x7FFFF + (size >> 20 & 1)) >> 20;
}

struct Tally {
  unsigned amax, saturated, underflowed;

  __device__ void add(Tally other) {
    amax = max(amax, other.amax);
    saturated += other.saturated;
    underflowed += other.underflowed;
  }

  // Every thread of the block must call this. One adds the block's tally to the buffers, which start at zero.
  __device__ void publish(unsigned* amax_bits, unsigned long long* workspace) {
    __shared__ Tally of_warps[BLOCK / WARP];
    for (int step = 1; step < WARP; step *= 2)
      add({__shfl_xor_sync(0xFFFFFFFF, amax, step), __shfl_xor_sync(0xFFFFFFFF, saturated, step),
           __shfl_xor_sync(0xFFFFFFFF, underflowed, step)});
    if (threadIdx.x % WARP == 0) of_warps[threadIdx.x / WARP] = *this;
    __syncthreads();
    if (threadIdx.x != 0) return;
    for (int warp = 1; warp < BLOCK / WARP; ++warp) add(of_warps[warp]);
    atomicMax(amax_bits, amax);
    if (saturated) atomicAdd(workspace, (unsigned long long)saturated);
    if (underflowed) atomicAdd(workspace + 1, (unsigned long long)underflowed);
  }
};

// Writes a norm's results both as T and as E4M3.
template <class T>
struct Quantizer {
  typename T::Stored* y;
  unsigned char* data;
  float scale;
  Tally tally;

  __device__ void operator()(long long offset, int left, float (&values)[VEC]) {
    store<T>(y + offset, left, values);
    unsigned long long codes = 0;
#pragma unroll
    for (int i = 0; i < VEC; ++i) {
      float value = i < left ? T::widen(T::narrow(values[i])) : 0.0f;  // what is cast is y as stored
      float scaled = __fmul_rn(value, scale);
      unsigned code = to_e4m3(scaled), size = __float_as_uint(scaled) & MAGNITUDE;
      codes |= (unsigned long long)code << 8 * i;
      bool saturated = size > E4M3_MAX && size <= INFINITE, underflowed = value != 0 && !(code & 0x7F);
      tally.add({__float_as_uint(value) & MAGNITUDE, saturated, underflowed});
    }
    unsigned char* to = data + offset;
    if (left >= VEC && (unsigned long long)to % VEC == 0) {
      *(unsigned long long*)to = codes;
    } else {
      for (int i = 0; i < VEC && i < left; ++i) to[i] = codes >> 8 * i;
    }
  }
};

// `bias` may be null. Hands each vector of results to emit(offset, left, values), as rms_norm does.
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
    for (int i = 0; i < VEC; ++i)  // where the variance overflows x - mean may too, and inf * 0 is NaN
      xs[i] = __fmul_rn(rstd == 0 ? 0.0f : __fmul_rn(__fsub_rn(xs[i], mean), rstd), ws[i]);
    if (bias) {
      load<T>(bias + at, hidden - at, ws);
#pragma unroll
      for (int i = 0; i < VEC; ++i) xs[i] = __fadd_rn(xs[i], ws[i]);
    }
    emit(row.offset + at, hidden - at, xs);
  }
}

// In place of two memsets, so that a captured graph holds kernel nodes only.
KERNEL fill_zeros(unsigned* amax_bits, unsigned long long* workspace) {
  if (threadIdx.x == 0) *amax_bits = 0;
  if (threadIdx.x < 2) workspace[threadIdx.x] = 0;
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
