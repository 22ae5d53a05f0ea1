// Shared by the CPU kernels. They are built with -ffp-contract=off, so the only FMAs are the explicit ones.
// No result depends on the number of threads, and a token's result depends on no other token.
#pragma once

#include <immintrin.h>
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <type_traits>
#include <vector>

#if defined(__AVX512F__)
constexpr long LANES = 16, VECTORS = 4;  // a tile's sums take 24 of the 32 registers
#elif defined(__AVX2__) && defined(__FMA__)
constexpr long LANES = 8, VECTORS = 2;  // 12 of the 16
#else
#error "they need AVX2 and FMA"
#endif

typedef float Vec __attribute__((vector_size(4 * LANES), aligned(4)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef uint16_t HalfBits __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
enum class Bf16 : uint16_t {};

template <class T>
constexpr bool IS_FP32 = std::is_same_v<T, float>;

inline Vec& at(float* place) { return *reinterpret_cast<Vec*>(place); }
inline const Vec& at(const float* place) { return *reinterpret_cast<const Vec*>(place); }
inline Vec splat(float value) { return value - Vec{}; }
inline Vec larger(Vec a, Vec b) { return a > b ? a : b; }
inline long ceil_div(long a, long b) { return (a + b - 1) / b; }

inline Vec fused(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
    return _mm512_fmadd_ps(a, b, c);
#else
    return _mm256_fmadd_ps(a, b, c);
#endif
}

// Loads min(count, LANES) values and pads the rest, since the end of a row may be shorter than a vector.
inline Vec load(const float* from, long count, float padding = 0) {
    if (count >= LANES) return at(from);
    Vec values = splat(padding);
    std::memcpy(&values, from, 4 * count);
    return values;
}

inline void store(float* to, long count, Vec values) {
    if (count >= LANES) at(to) = values;
    else std::memcpy(to, &values, 4 * count);
}

// Rounds fp32 bits, one or a vector of them, to bf16's: to nearest, ties to even. They stay in the upper half.
template <class Unsigned, class Flag>
Unsigned nearest_bf16(Unsigned bits, Flag is_nan) {
    const Unsigned nearest = bits + 0x7FFF + (bits >> 16 & 1), quiet_nan = bits | 0x400000;
    return (is_nan ? quiet_nan : nearest) & 0xFFFF0000;
}

inline uint32_t bits_of(float value) { return __builtin_bit_cast(uint32_t, value); }
inline float widen(float value) { return value; }
inline float widen(Bf16 value) { return __builtin_bit_cast(float, uint32_t(value) << 16); }

template <class T>
T narrow(float value) {
    if constexpr (IS_FP32<T>) return value;
    else return Bf16(nearest_bf16(bits_of(value), std::isnan(value)) >> 16);
}

// Rounds to T's precision, where PyTorch's unfused operations would store a T.
template <class T>
float rounded(float value) {
    return IS_FP32<T> ? value : __builtin_bit_cast(float, nearest_bf16(bits_of(value), std::isnan(value)));
}

template <class T>
Vec rounded(Vec values) {
    return IS_FP32<T> ? values : (Vec)nearest_bf16((Bits)values, values != values);
}

inline Vec widen(HalfBits halves) {
#if defined(__AVX512F__)
    return (Vec)((Bits)_mm512_cvtepu16_epi32((__m256i)halves) << 16);
#else
    return (Vec)((Bits)_mm256_cvtepu16_epi32((__m128i)halves) << 16);
#endif
}

inline Vec load(const Bf16* from, long count) {
    if (__builtin_expect(count >= LANES, true)) return widen(*reinterpret_cast<const HalfBits*>(from));
    HalfBits halves = {};
    std::memcpy(&halves, from, 2 * count);
    return widen(halves);
}

inline void store(Bf16* to, long count, Vec values) {
    const HalfBits halves = __builtin_convertvector(nearest_bf16((Bits)values, values != values) >> 16, HalfBits);
    if (__builtin_expect(count >= LANES, true)) *reinterpret_cast<HalfBits*>(to) = halves;
    else for (long lane = 0; lane < count; lane++) to[lane] = Bf16(halves[lane]);
}

// Copies values from one dtype to another.
template <class From, class To>
void convert(const From* from, long count, To* to) {
    for (long i = 0; i < count; i += LANES) store(to + i, count - i, load(from + i, count - i));
}

inline float largest(const float* row, long count) {
    Vec most = splat(-INFINITY);
    for (long i = 0; i < count; i += LANES) most = larger(most, load(row + i, count - i, -INFINITY));
    return *std::max_element(&most[0], &most[0] + LANES);
}

// Computes e^x for x <= 0, to about 1 ulp. Flushes subnormal results, which are slow, to 0. NaN stays NaN.
inline Vec exp_of(Vec x) {
    const Vec shifted = fused(x, splat(1.44269504f), splat(12582912.f));  // 1.5 * 2^23, which rounds to an integer
    const Vec n = shifted - 12582912.f;
    const Vec r = fused(n, splat(2.12194440e-4f), fused(n, splat(-0.693359375f), x));  // x - n ln 2, in two parts
    Vec series = splat(1.f / 5040);
    for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f}) series = fused(series, r, splat(term));
    return x < -87.f ? Vec{} : series * (Vec)(((Bits)shifted + 127) << 23);
}

// Returns thread-local scratch memory, reused between calls and aligned to a cache line.
inline float* scratch(long floats) {
    static thread_local std::vector<float> memory;
    if (long(memory.size()) < floats + 16) memory.resize(floats + 16);
    return reinterpret_cast<float*>((reinterpret_cast<uintptr_t>(memory.data()) + 63) & ~uintptr_t(63));
}

// Exports a kernel as a pointer, so that a template's signature is written once.
#define EXPORT(name, ...)    \
    extern "C" {             \
    auto name = __VA_ARGS__; \
    }
#define EXPORT_FOR_BOTH_DTYPES(kernel) EXPORT(kernel##_float32, kernel<float>) EXPORT(kernel##_bfloat16, kernel<Bf16>)
