// Stands in for the compiler's header, so that any processor can run the kernels' AVX-512 BF16 path, a lane at a time.
// Unlike the instructions, it keeps subnormal values.
#pragma once

#include <cmath>
#include <cstdint>

#define __AVX512F__ 1
#define __AVX512BF16__ 1

typedef float __m512 __attribute__((vector_size(64)));
typedef uint16_t __m512i __attribute__((vector_size(64)));
typedef uint16_t __m256i __attribute__((vector_size(32)));
typedef __m512i __m512bh;

#define EACH_LANE(Result, lanes, value)                \
    Result result;                                     \
    for (int i = 0; i < lanes; i++) result[i] = value; \
    return result;
#define INSTRUCTION __attribute__((noinline)) static

inline float as_float(uint16_t bits) { return __builtin_bit_cast(float, uint32_t(bits) << 16); }

inline uint16_t as_bf16(float value) {
    const uint32_t bits = __builtin_bit_cast(uint32_t, value), rest = bits & 0xFFFF, kept = bits >> 16;
    if (std::isnan(value)) return kept | 0x40;
    return kept + (rest > 0x8000 || (rest == 0x8000 && kept % 2));
}

INSTRUCTION __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) { EACH_LANE(__m512, 16, std::fma(a[i], b[i], c[i])) }

INSTRUCTION __m512 _mm512_dpbf16_ps(__m512 sums, __m512bh a, __m512bh b) {
    auto add = [&](int term, float sum) { return std::fma(as_float(a[term]), as_float(b[term]), sum); };
    EACH_LANE(__m512, 16, add(2 * i, add(2 * i + 1, sums[i])))
}

INSTRUCTION __m512bh _mm512_cvtne2ps_pbh(__m512 high, __m512 low) {
    EACH_LANE(__m512bh, 32, as_bf16(i < 16 ? low[i] : high[i - 16]))
}

INSTRUCTION __m512i _mm512_maskz_loadu_epi16(uint32_t mask, const void* from) {
    EACH_LANE(__m512i, 32, mask >> i & 1 ? static_cast<const uint16_t*>(from)[i] : 0)
}

INSTRUCTION __m512i _mm512_permutexvar_epi16(__m512i indices, __m512i values) {
    EACH_LANE(__m512i, 32, values[indices[i] % 32])
}

INSTRUCTION __m512i _mm512_cvtepu16_epi32(__m256i values) { EACH_LANE(__m512i, 32, i % 2 ? 0 : values[i / 2]) }
