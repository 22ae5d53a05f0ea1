// Shared by the norm kernels: the sum over the hidden dimension, and RMSNorm's forward. Inputs are [tokens, hidden].
//
// Every operation is correctly rounded. The sum has a fixed order: element i is added to lane i % 2048, in order,
// and then the lanes are summed pairwise.
#include "common.cuh"

// A thread's share of one token. A block takes BLOCK / threads tokens, where `threads` is a power of two.
// Lanes that a small hidden size leaves empty would add zeros, so the result is bitwise the same for any launch shape.
struct Row {
  long long index, offset;
  int width, first, stride, threads;

  __device__ Row(long long rows, int hidden, int row_threads) {
    threads = row_threads;
    index = (long long)blockIdx.x * (BLOCK / threads) + threadIdx.x / threads;
    offset = index * hidden;
    width = index < rows ? hidden : 0;  // spare threads touch no memory, but still reach the barriers
    first = threadIdx.x % threads * VEC;
    stride = threads * VEC;
  }

  // Sums the token's lanes. Each of its threads gets the result. Put a barrier between two calls: they share a buffer.
  __device__ float sum(float (&lanes)[VEC]) const {
    __shared__ float warp_sums[BLOCK / WARP];
#pragma unroll
    for (int step = 1; step < VEC; step *= 2)
#pragma unroll
      for (int i = 0; i < VEC; i += 2 * step) lanes[i] = __fadd_rn(lanes[i], lanes[i + step]);
    float total = lanes[0];
    for (int step = 1; step < threads && step < WARP; step *= 2)
      total = __fadd_rn(total, __shfl_xor_sync(0xFFFFFFFF, total, step));
    if (threads <= WARP) return total;

    int warps = threads / WARP, warp = threadIdx.x / WARP;
    if (threadIdx.x % WARP == 0) warp_sums[warp] = total;
    __syncthreads();
    total = warp_sums[warp / warps * warps + threadIdx.x % warps];
    for (int step = 1; step < warps; step *= 2) total = __fadd_rn(total, __shfl_xor_sync(0xFFFFFFFF, total, step));
    return total;
  }
};

__device__ inline float scale_of(float weight, int unit_offset) {
  return unit_offset ? __fadd_rn(1.0f, weight) : weight;
}

template <class T>
__device__ inline float normalize(float x, float rstd, int round_first) {
  float normalized = __fmul_rn(x, rstd);
  return round_first ? rounded<T>(normalized) : normalized;
}

__device__ inline float rstd_of(float sum_of_squares, int hidden, float eps) {
  return __fdiv_rn(1.0f, __fsqrt_rn(__fadd_rn(__fdiv_rn(sum_of_squares, (float)hidden), eps)));
}

// Computes RMSNorm, and passes each vector of results to emit(offset, left, values), not yet rounded to T.
template <class T, class Emit, class S = typename T::Stored>
__device__ inline void rms_norm(const S* x, const S* weight, float* rstds, long long rows, int hidden, int row_threads,
                                float eps, int unit_offset, int round_first, Emit&& emit) {
  Row row(rows, hidden, row_threads);
  float lanes[VEC] = {}, xs[VEC], ws[VEC];
  for (int at = row.first; at < row.width; at += row.stride) {
    load<T>(x + row.offset + at, hidden - at, xs);
#pragma unroll
    for (int i = 0; i < VEC; ++i) lanes[i] = __fadd_rn(lanes[i], __fmul_rn(xs[i], xs[i]));
  }
  float rstd = rstd_of(row.sum(lanes), hidden, eps);
  if (row.width && row.first == 0) rstds[row.index] = rstd;

  for (int at = row.first; at < row.width; at += row.stride) {
    load<T>(x + row.offset + at, hidden - at, xs);
    load<T>(weight + at, hidden - at, ws);
#pragma unroll
    for (int i = 0; i < VEC; ++i) xs[i] = __fmul_rn(normalize<T>(xs[i], rstd, round_first), scale_of(ws[i], unit_offset));
    emit(row.offset + at, hidden - at, xs);
  }
}
