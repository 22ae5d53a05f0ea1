// Deterministic RMSNorm. nemo_rl_lite/ops/rms_norm_torch.py gives the same bits on a CPU.
//
// No headers, so NVRTC compiles it without a toolkit. Every operation is a correctly rounded fp32
// intrinsic, which the compiler may neither fuse nor reorder. The sums have one order:
//   along a row   element i is added to lane i % 2048, in order; the lanes are summed as a tree of neighbours
//   down a column rows are added in order in tiles of 32, and so are the tiles' sums, until one row is left

constexpr int BLOCK = 256;
constexpr int WARP = 32;
constexpr int VEC = 8;  // elements a thread takes at once: one 16-byte load, or two in fp32
constexpr int TILE = 32;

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

  // Every thread of the row gets the sum. Call once a kernel: the shared buffer is not fenced for reuse.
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

template <class T, class S = typename T::Stored>
__device__ inline void forward(const S* x, const S* weight, S* y, float* rstds, long long rows, int hidden,
                               int row_threads, float eps, int unit_offset, int round_first) {
  Row row(rows, hidden, row_threads);
  float lanes[VEC] = {}, xs[VEC], ws[VEC];
  for (int at = row.first; at < row.width; at += row.stride) {
    load<T>(x + row.offset + at, hidden - at, xs);
#pragma unroll
    for (int i = 0; i < VEC; ++i) lanes[i] = __fadd_rn(lanes[i], __fmul_rn(xs[i], xs[i]));
  }
  float mean_square = __fdiv_rn(row.sum(lanes), (float)hidden);
  float rstd = __fdiv_rn(1.0f, __fsqrt_rn(__fadd_rn(mean_square, eps)));
  if (row.width && row.first == 0) rstds[row.index] = rstd;

  for (int at = row.first; at < row.width; at += row.stride) {
    load<T>(x + row.offset + at, hidden - at, xs);
    load<T>(weight + at, hidden - at, ws);
#pragma unroll
    for (int i = 0; i < VEC; ++i) xs[i] = __fmul_rn(normalize<T>(xs[i], rstd, round_first), scale_of(ws[i], unit_offset));
    store<T>(y + row.offset + at, hidden - at, xs);
  }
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

// Each thread owns VEC columns of one tile of rows, so nothing is shared and no atomics are needed.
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

#define KERNEL extern "C" __global__ void __launch_bounds__(BLOCK)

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
