// Shared by the CPU kernels. They are built with -ffp-contract=off, so the only FMAs are the explicit ones.
// No result depends on the number of threads, and a token's result depends on no other token.
#pragma once

#include <immintrin.h>
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#if defined(__AVX512F__)
constexpr long LANES = 16, VECTORS = 4;  // a tile's sums take 24 of the 32 registers
#elif defined(__AVX2__) && defined(__FMA__)
constexpr long LANES = 8, VECTORS = 2;  // 12 of the 16
#else
#error "they need AVX2 and FMA"
#endif
constexpr long TILE_ROWS = 6, PANEL = LANES * VECTORS;

typedef float Vec __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t IntVec __attribute__((vector_size(4 * LANES)));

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

// Computes e^x for x <= 0, to about 1 ulp. Flushes subnormal results, which are slow, to 0. NaN stays NaN.
inline Vec exp_of(Vec x) {
    const Vec shifted = fused(x, splat(1.44269504f), splat(12582912.f));  // 1.5 * 2^23, which rounds to an integer
    const Vec n = shifted - 12582912.f;
    const Vec r = fused(n, splat(2.12194440e-4f), fused(n, splat(-0.693359375f), x));  // x - n ln 2, in two parts
    Vec series = splat(1.f / 5040);
    for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f}) series = fused(series, r, splat(term));
    return x < -87.f ? Vec{} : series * (Vec)(((IntVec)shifted + 127) << 23);
}

// Returns thread-local scratch memory, reused between calls and aligned to a cache line.
inline float* scratch(long floats) {
    static thread_local std::vector<float> memory;
    if (long(memory.size()) < floats + 16) memory.resize(floats + 16);
    return reinterpret_cast<float*>((reinterpret_cast<uintptr_t>(memory.data()) + 63) & ~uintptr_t(63));
}

template <class Value>
struct Strided {
    Value* data;
    long row, column;
    Value& operator()(long i, long j) const { return data[i * row + j * column]; }
    Strided from(long i, long j) const { return {&(*this)(i, j), row, column}; }
    Strided transposed() const { return {data, column, row}; }
};
using Matrix = Strided<const float>;

// How a matmul treats its output: overwrites it, adds the finished sums to it, or starts its accumulators from it.
enum class Output { replace, add, resume };

// The micro-kernel: c[ROWS, PANEL] = a[ROWS, depth] @ b[depth, PANEL]. Each element is one chain of FMAs, in order.
template <long ROWS, Output OUTPUT>
void tile(long depth, Matrix a, const float* b, float* c, long c_row) {
    auto place = [&](long n) { return c + n / VECTORS * c_row + n % VECTORS * LANES; };
    Vec sums[ROWS * VECTORS];  // in registers, since every loop over them is unrolled
#pragma GCC unroll 24
    for (long n = 0; n < ROWS * VECTORS; n++) {
        __builtin_prefetch(place(n), 1, 2);
        sums[n] = OUTPUT == Output::resume ? at(place(n)) : Vec{};
    }
    long k = 0;
    do {
#pragma GCC unroll 4
        for (long n = 0; n < PANEL; n += 16) __builtin_prefetch(b + (k + 8) * PANEL + n);
#pragma GCC unroll 24
        for (long n = 0; n < ROWS * VECTORS; n++)
            sums[n] = fused(splat(a(n / VECTORS, k)), at(b + k * PANEL + n % VECTORS * LANES), sums[n]);
    } while (++k < depth);
#pragma GCC unroll 24
    for (long n = 0; n < ROWS * VECTORS; n++) at(place(n)) = OUTPUT == Output::add ? at(place(n)) + sums[n] : sums[n];
}

template <Output O>
constexpr decltype(&tile<1, O>) TILES[] = {tile<1, O>, tile<2, O>, tile<3, O>, tile<4, O>, tile<5, O>, tile<6, O>};

// Applies `tile` to any number of rows, and up to PANEL columns.
inline void times_panel(long rows, long columns, long depth, Matrix a, const float* b, float* c, long c_row, Output output) {
    const auto& tiles = output == Output::replace ? TILES<Output::replace>
                        : output == Output::add   ? TILES<Output::add>
                                                  : TILES<Output::resume>;
    for (long i = 0; i < rows; i += TILE_ROWS, c += TILE_ROWS * c_row) {
        const long count = std::min(TILE_ROWS, rows - i);
        if (columns >= PANEL) {
            tiles[count - 1](depth, a.from(i, 0), b, c, c_row);
            continue;
        }
        float whole[TILE_ROWS][PANEL] = {};
        for (long r = 0; r < count; r++) std::memcpy(whole[r], c + r * c_row, 4 * columns);
        tiles[count - 1](depth, a.from(i, 0), b, whole[0], PANEL);
        for (long r = 0; r < count; r++) std::memcpy(c + r * c_row, whole[r], 4 * columns);
    }
}

// Transposes a square by interleaving the rows of its two halves, log2(LANES) times.
inline void transpose(Vec (&square)[LANES]) {
    IntVec low;
#pragma GCC unroll 16
    for (int lane = 0; lane < LANES; lane++) low[lane] = lane / 2 + lane % 2 * LANES;
#pragma GCC unroll 4
    for (long round = 1; round < LANES; round *= 2) {
        Vec mixed[LANES];
#pragma GCC unroll 8
        for (long i = 0; i < LANES / 2; i++) {
            mixed[2 * i] = __builtin_shuffle(square[i], square[i + LANES / 2], low);
            mixed[2 * i + 1] = __builtin_shuffle(square[i], square[i + LANES / 2], low + int(LANES / 2));
        }
#pragma GCC unroll 16
        for (long i = 0; i < LANES; i++) square[i] = mixed[i];
    }
}

// Copies b[depth, columns] into panels of [depth, PANEL], padded with zeros. One of b's strides is 1.
inline void pack_panels(Matrix b, long depth, long columns, float* panels) {
    const long padded = ceil_div(columns, PANEL) * PANEL;
    auto place = [&](long k, long j) -> Vec& { return at(panels + (j / PANEL * depth + k) * PANEL + j % PANEL); };
    if (b.column == 1) {
        for (long k = 0; k < depth; k++)
            for (long j = 0; j < padded; j += LANES) place(k, j) = j < columns ? load(&b(k, j), columns - j) : Vec{};
        return;
    }
    for (long j = 0; j < padded; j += LANES)
        for (long k = 0; k < depth; k += LANES) {
            Vec square[LANES];
            for (long i = 0; i < LANES; i++) {
                square[i] = j + i < columns ? load(&b(k, j + i), depth - k) : Vec{};
                __builtin_prefetch(&b(k, j + i + LANES), 0, 2);
            }
            transpose(square);
            for (long i = 0; i < std::min(LANES, depth - k); i++) place(k + i, j) = square[i];
        }
}
