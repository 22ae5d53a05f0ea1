// The micro-kernel of matmuls and attention, and the copies that lay out its operands.
//
// It multiplies 32-bit words and accumulates in fp32. A word holds TERMS terms of a sum: two bf16 where the processor has
// their dot product, and otherwise one fp32, to which a bf16 is widened. Words are stored as floats either way.
#pragma once

#include "simd.h"

// The dot product is known to pay only on processors without AMX.
#if defined(__AVX512BF16__) && !defined(__AMX_BF16__)
#define HAS_DOT 1
#else
#define HAS_DOT 0
#endif

template <class T>
constexpr long TERMS_OF = HAS_DOT && !IS_FP32<T> ? 2 : 1;
constexpr long TILE_ROWS = 6, PANEL = LANES * VECTORS;

template <class Value>
struct Strided {
    const Value* data;
    long row, column;
    const Value& operator()(long i, long j) const { return data[i * row + j * column]; }
    Strided from(long i, long j) const { return {&(*this)(i, j), row, column}; }
    Strided transposed() const { return {data, column, row}; }
};
using Matrix = Strided<float>;

// Adds the products of a's and b's terms to the sums. The dot product is two FMAs, the upper halves' first.
template <long TERMS>
Vec accumulate(Vec a, Vec b, Vec sums) {
#if HAS_DOT
    if (TERMS == 2) return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
#endif
    return fused(a, b, sums);
}

// Loads a vector of words from consecutive terms of one sum. Terms past `count` are 0.
template <long TERMS, class T>
Vec words_along(const T* from, long count) {
#if HAS_DOT
    if constexpr (TERMS == 2 && IS_FP32<T>)
        return (Vec)_mm512_cvtne2ps_pbh(count > LANES ? load(from + LANES, count - LANES) : Vec{}, load(from, count));
    if constexpr (TERMS == 2 && !IS_FP32<T>)
        return (Vec)_mm512_maskz_loadu_epi16(count >= 2 * LANES ? ~0u : (1u << count) - 1, from);
#endif
    return load(from, count);
}

// Which of a word's two terms is added first. `in_memory` is what `words_along` gives. Both operands must agree.
enum class Order { in_memory, earlier_first };

// Loads the first word of each column of terms[depth, count], whose rows are contiguous.
template <long TERMS, class T>
Vec words_across(Strided<T> terms, long depth, long count, Order order) {
    Vec low = load(terms.data, count);
#if HAS_DOT
    if (TERMS == 2) {
        Vec high = depth > 1 ? load(&terms(1, 0), count) : Vec{};
        if (order == Order::earlier_first) std::swap(low, high);
        if (!IS_FP32<T>) return (Vec)((Bits)high | (Bits)low >> 16);
        const Bits lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}, interleaved = lanes | (lanes + 16) << 16;
        return (Vec)_mm512_permutexvar_epi16((__m512i)interleaved, (__m512i)_mm512_cvtne2ps_pbh(high, low));
    }
#endif
    return low;
}

// How a matmul treats its output: overwrites it, adds the finished sums to it, or starts its accumulators from it.
enum class Output { replace, add, resume };

// The micro-kernel: c[ROWS, PANEL] = a[ROWS, words] @ b[words, PANEL]. Each element is one chain of FMAs, in order.
template <long TERMS, long ROWS, Output OUTPUT>
void tile(long words, Matrix a, const float* b, float* c, long c_row) {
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
            sums[n] = accumulate<TERMS>(splat(a(n / VECTORS, k)), at(b + k * PANEL + n % VECTORS * LANES), sums[n]);
    } while (++k < words);
#pragma GCC unroll 24
    for (long n = 0; n < ROWS * VECTORS; n++) at(place(n)) = OUTPUT == Output::add ? at(place(n)) + sums[n] : sums[n];
}

template <long T, Output O>
constexpr decltype(&tile<T, 1, O>) TILES[] = {tile<T, 1, O>, tile<T, 2, O>, tile<T, 3, O>,
                                              tile<T, 4, O>, tile<T, 5, O>, tile<T, 6, O>};

// Applies `tile` to any number of rows, and up to PANEL columns. `a` and `b` hold words, and `depth` counts terms.
template <long TERMS>
void times_panel(long rows, long columns, long depth, Matrix a, const float* b, float* c, long c_row, Output output) {
    const long words = ceil_div(depth, TERMS);
    const auto& tiles = output == Output::replace ? TILES<TERMS, Output::replace>
                        : output == Output::add   ? TILES<TERMS, Output::add>
                                                  : TILES<TERMS, Output::resume>;
    for (long i = 0; i < rows; i += TILE_ROWS, c += TILE_ROWS * c_row) {
        const long count = std::min(TILE_ROWS, rows - i);
        if (columns >= PANEL) {
            tiles[count - 1](words, a.from(i, 0), b, c, c_row);
            continue;
        }
        float whole[TILE_ROWS][PANEL] = {};
        for (long r = 0; r < count; r++) std::memcpy(whole[r], c + r * c_row, 4 * columns);
        tiles[count - 1](words, a.from(i, 0), b, whole[0], PANEL);
        for (long r = 0; r < count; r++) std::memcpy(c + r * c_row, whole[r], 4 * columns);
    }
}

// Transposes a square by interleaving the rows of its two halves, log2(LANES) times.
inline void transpose(Vec (&square)[LANES]) {
    Bits low;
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

// Copies b[depth, columns] into panels of [words, PANEL], padded with zeros. One of b's strides is 1.
template <long TERMS, class T>
void pack_panels(Strided<T> b, long depth, long columns, float* panels, Order order = Order::in_memory) {
    const long padded = ceil_div(columns, PANEL) * PANEL, words = ceil_div(depth, TERMS);
    auto place = [&](long word, long j) -> Vec& { return at(panels + (j / PANEL * words + word) * PANEL + j % PANEL); };
    if (b.column == 1) {
        for (long k = 0; k < depth; k += TERMS)
            for (long j = 0; j < padded; j += LANES)
                place(k / TERMS, j) = j < columns ? words_across<TERMS>(b.from(k, j), depth - k, columns - j, order) : Vec{};
        return;
    }
    for (long j = 0; j < padded; j += LANES)
        for (long word = 0; word < words; word += LANES) {
            const long k = word * TERMS;
            Vec square[LANES];
            for (long i = 0; i < LANES; i++) {
                square[i] = j + i < columns ? words_along<TERMS>(&b(k, j + i), depth - k) : Vec{};
                __builtin_prefetch(&b(k, j + i + LANES), 0, 2);
            }
            transpose(square);
            for (long i = 0; i < std::min(LANES, words - word); i++) place(word + i, j) = square[i];
        }
}

// Copies a[rows, depth] as words into `room`, which holds rows and words each rounded up to LANES. One stride is 1.
template <long TERMS, class T>
Matrix copy_words(Strided<T> a, long rows, long depth, float* room, Order order = Order::in_memory) {
    if (a.column == 1) {
        const long stride = ceil_div(depth, TERMS * LANES) * LANES;
        for (long i = 0; i < rows; i++)
            for (long k = 0; k < depth; k += TERMS * LANES) {
                const Bits words = (Bits)words_along<TERMS>(&a(i, k), depth - k);
                const bool swaps_halves = TERMS == 2 && order == Order::earlier_first;
                at(room + i * stride + k / TERMS) = (Vec)(swaps_halves ? words << 16 | words >> 16 : words);
            }
        return {room, stride, 1};
    }
    const long stride = ceil_div(rows, LANES) * LANES;
    for (long k = 0; k < depth; k += TERMS)
        for (long i = 0; i < rows; i += LANES) {
            at(room + k / TERMS * stride + i) = words_across<TERMS>(a.from(i, k).transposed(), depth - k, rows - i, order);
            for (long term = 0; term < TERMS; term++) __builtin_prefetch(&a(i + rows, k + term), 0, 2);
        }
    return {room, 1, stride};
}

// Like `copy_words`, but returns `a` itself where its memory already is words.
template <long TERMS, class T>
Matrix as_words(Strided<T> a, long rows, long depth, float* room, Order order = Order::in_memory) {
    if constexpr (IS_FP32<T> && TERMS == 1) return a;
    if (!IS_FP32<T> && TERMS == 2 && order == Order::in_memory && a.column == 1 && a.row % 2 == 0 && depth % 2 == 0)
        return {reinterpret_cast<const float*>(a.data), a.row / 2, 1};
    return copy_words<TERMS>(a, rows, depth, room, order);
}
