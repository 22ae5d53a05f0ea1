// Shared by all CUDA kernels: number formats, vector loads and stores, and a block reduction.
//
// The kernels include no toolkit header, so NVRTC alone compiles them. The `_rn` intrinsics are correctly rounded fp32
// operations, which the compiler may neither fuse nor reorder.
#pragma once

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

// Loads min(left, VEC) elements as fp32, and pads them with zeros, which change no sum.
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

// Rounds min(left, VEC) values to T, and stores them.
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

template <class T>
__device__ inline float rounded(float value) {
  return T::widen(T::narrow(value));
}

// A grid-stride loop over `count` elements: calls visit(offset, left) for each of this thread's vectors.
template <class Visit>
__device__ inline void for_each_vector(long long count, Visit visit) {
  long long first = ((long long)blockIdx.x * BLOCK + threadIdx.x) * VEC, stride = (long long)gridDim.x * BLOCK * VEC;
  for (long long at = first; at < count; at += stride) visit(at, count - at < VEC ? int(count - at) : VEC);
}

// Reduces over the block in a fixed order. Every thread gets the result.
// Put a barrier between two calls: they may share a buffer.
template <class Value, class Combine>
__device__ inline Value block_reduce(Value value, Combine combine) {
  __shared__ Value of_warps[BLOCK / WARP];
  for (int step = 1; step < WARP; step *= 2) value = combine(value, __shfl_xor_sync(0xFFFFFFFF, value, step));
  if (threadIdx.x % WARP == 0) of_warps[threadIdx.x / WARP] = value;
  __syncthreads();
  value = of_warps[0];
  for (int warp = 1; warp < BLOCK / WARP; ++warp) value = combine(value, of_warps[warp]);
  return value;
}
