// FP8 casts that also find the amax and count saturation and underflow.
// Bitwise equal to the PyTorch path of `quantize` in nemo_rl_lite/ops/fp8/__init__.py.
//
// Blocks combine their statistics with integer atomics, whose order changes no result.
#include "common.cuh"

constexpr unsigned MAGNITUDE = 0x7FFFFFFF;  // without the sign, floats order as their bits do, with NaN on top
constexpr unsigned INFINITE = 0x7F800000;

template <int MANTISSA, int BIAS, unsigned LARGEST_BITS>
struct Float8 {
  static constexpr unsigned LARGEST = LARGEST_BITS;

  // Rounds to nearest, ties to even, and saturates. Uses integer arithmetic, since sm_80 has no FP8 conversion.
  __device__ static unsigned narrow(float value) {
    constexpr int DROPPED = 23 - MANTISSA;
    constexpr unsigned LEAST_NORMAL = (128 - BIAS) << 23, SPACER = LEAST_NORMAL + (DROPPED << 23);
    unsigned bits = __float_as_uint(value), sign = bits >> 24 & 0x80;
    if (value != value) return sign | 0x7F;
    unsigned size = min(bits & MAGNITUDE, LARGEST_BITS);
    // Floats next to SPACER lie as far apart as this format's subnormals do, so the addition rounds.
    if (size < LEAST_NORMAL) return sign | (__float_as_uint(__fadd_rn(__uint_as_float(size), __uint_as_float(SPACER))) & 0xF);
    unsigned half = (1 << (DROPPED - 1)) - 1 + (size >> DROPPED & 1);
    return sign | (size - ((127 - BIAS) << 23) + half) >> DROPPED;
  }
};
using E4M3 = Float8<3, 7, 0x43E00000>;   // up to 448
using E5M2 = Float8<2, 15, 0x47600000>;  // up to 57,344

using Codes = unsigned long long;  // VEC FP8 values, the first in the lowest byte

// A thread's statistics of what it has cast. `amax` holds a float's bits.
struct Tally {
  unsigned amax, saturated, underflowed;

  __device__ void add(Tally other) {
    amax = max(amax, other.amax);
    saturated += other.saturated;
    underflowed += other.underflowed;
  }

  template <class F>
  __device__ Codes cast(const float (&values)[VEC], float scale) {
    Codes codes = 0;
#pragma unroll
    for (int i = 0; i < VEC; ++i) {
      float scaled = __fmul_rn(values[i], scale);
      unsigned code = F::narrow(scaled), size = __float_as_uint(scaled) & MAGNITUDE;
      codes |= (Codes)code << 8 * i;
      bool saturates = size > F::LARGEST && size <= INFINITE, underflows = values[i] != 0 && !(code & 0x7F);
      add({__float_as_uint(values[i]) & MAGNITUDE, saturates, underflows});
    }
    return codes;
  }

  // Adds the block's tally to the buffers, which start at zero. Every thread of the block must call this.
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

__device__ inline void store_codes(unsigned char* to, int left, Codes codes) {
  if (left >= VEC && (unsigned long long)to % VEC == 0) {
    *(Codes*)to = codes;
  } else {
    for (int i = 0; i < VEC && i < left; ++i) to[i] = codes >> 8 * i;
  }
}

// Zeroes amax and the two counts. It replaces two memsets, so that a captured CUDA graph holds only kernel nodes.
KERNEL fill_zeros(unsigned* amax_bits, unsigned long long* workspace) {
  if (threadIdx.x == 0) *amax_bits = 0;
  if (threadIdx.x < 2) workspace[threadIdx.x] = 0;
}
