// What the norm kernels share: number formats, vector loads and stores, the sum along a row, and RMSNorm's forward.
//
// No toolkit headers, so NVRTC alone compiles it. Every operation is a correctly rounded fp32 intrinsic, which the
// compiler may neither fuse nor reorder. A sum along a row has one order: element i is added to lane i % 2048, in
// order, and the lanes are summed as a tree of neighbours.

constexpr int BLOCK = 256;
constexpr int WARP = 32;
constexpr int VEC = 8;  // elements a thread takes at once: one 16-byte load, or two in fp32

#define KERNEL extern "C" __global__ void __launch_bounds__(BLOCK)

#ifndef HOST_SHIM
__device__ inline float half_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
__device__ inline unsigned short float_to_half(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
#endif

struct Float32 {
  using Stored = float;
  __device__ static float widen(float value) { return value; }
  __device__ static float narrow(float value) { return value; }
};

struct Float16 {
  using Stored = unsigned short;
  __device__ static float widen(Stored bits) { return half_to_float(bits); }
  __device__ static Stored narrow(float value) { return float_to_half(value); }
};

struct BFloat16 {
  using Stored = unsigned short;
  __device__ static float widen(Stored bits) { return __uint_as_float((unsigned)bits << 16); }
  __device__ static Stored narrow(float value) {
    unsigned bits = __float_as_uint(value);
    return value != value ? 0x7FC0 : (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;  // to nearest, ties to even
  }
};

// Moves as one 16-byte access. A struct of 16-bit elements would be split into eight.
struct alignas(16) Words {
  unsigned word[4];
};

__device__ inline bool is_aligned(const void* address) { return (unsigned long long)address % 16 == 0; }

// Reads up to VEC of the `left` elements at `from`; the rest are zeros, which change no sum.
template <class T>
__device__ inline void load(const typename T::Stored* from, int left, float (&values)[VEC]) {
  if (left >= VEC && is_aligned(from)) {
    if constexpr (sizeof(*from) == 4) {
      Words low = ((const Words*)from)[0], high = ((const Words*)from)[1];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        values[i] = __uint_as_float(low.word[i]);
        values[i + 4] = __uint_as_float(high.word[i]);
      }
    } else {
      Words pairs = *(const Words*)from;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        values[2 * i] = T::widen(pairs.word[i] & 0xFFFF);
        values[2 * i + 1] = T::widen(pairs.word[i] >> 16);
      }
    }
  } else {
#pragma unroll
    for (int i = 0; i < VEC; ++i) values[i] = i < left ? T::widen(from[i]) : 0.0f;
  }
}

template <class T>
__device__ inline void store(typename T::Stored* to, int left, const float (&values)[VEC]) {
  if (left >= VEC && is_aligned(to)) {
    Words out;
    if constexpr (sizeof(*to) == 4) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
#pragma unroll
        for (int i = 0; i < 4; ++i) out.word[i] = __float_as_uint(values[4 * half + i]);
        ((Words*)to)[half] = out;
      }
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) out.word[i] = T::narrow(values[2 * i]) | (unsigned)T::narrow(values[2 * i + 1]) << 16;
      *(Words*)to = out;
    }
  } else {
#pragma unroll
    for (int i = 0; i < VEC; ++i)
      if (i < left) to[i] = T::narrow(values[i]);
  }
}

// A block takes BLOCK / threads rows, `threads` being a power of two. Lanes that a short row leaves empty
// would add zeros, so the launch shape changes no bit.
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

  // Every thread of the row gets the sum. Put a barrier between two calls: they share a buffer.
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
  return round_first ? T::widen(T::narrow(normalized)) : normalized;
}

__device__ inline float rstd_of(float sum_of_squares, int hidden, float eps) {
  return __fdiv_rn(1.0f, __fsqrt_rn(__fadd_rn(__fdiv_rn(sum_of_squares, (float)hidden), eps)));
}

// Hands each vector of results to emit(offset, left, values), not yet rounded to T.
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
