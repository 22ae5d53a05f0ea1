// Matmuls of fp32 or bf16 with fp32 sums, blocked for the caches as in Goto and van de Geijn (2008).
#include <unistd.h>

#include "tiles.h"

namespace {
constexpr long MOST_WORDS = 640;       // TILE_ROWS rows of this length stay in L1
constexpr long STRIP = 8 * TILE_ROWS;  // rows of a transposed a, copied at once so that cache lines are read whole
constexpr long PACKING_ROWS = 24;      // packing b costs about as much as multiplying it by this many rows
constexpr long FEW_ROWS = 64;
// The size of a block of b: under half of L2. It changes no sum's order.
const long BLOCK_WORDS = std::clamp(sysconf(_SC_LEVEL2_CACHE_SIZE), 512L << 10, 2L << 20) / 9;

// Returns the size of the fewest equal blocks, of at most `most` each, that cover `count`.
long block_size(long count, long most) { return ceil_div(count, ceil_div(count, most)); }

template <class T, class Result>
void multiply(long m, long n, long k, Strided<T> a, Strided<T> b, Result* c, long c_row, bool add) {
    constexpr long TERMS = TERMS_OF<T>;
    const long words = block_size(ceil_div(k, TERMS), MOST_WORDS), depth = words * TERMS;
    const long width = PANEL * block_size(ceil_div(n, PANEL), std::max(1L, BLOCK_WORDS / (words * PANEL)));
    // A bf16 result is rounded once, so its sums wait in fp32 until the last block of terms.
    const long waiting_rows = IS_FP32<Result> ? 0 : k > depth ? m : TILE_ROWS;
    float *panels = scratch((words + waiting_rows) * width + MOST_WORDS * STRIP), *waiting = panels + words * width;
    float* room = waiting + waiting_rows * width;
    for (long j = 0; j < n; j += width)
        for (long p = 0; p < k; p += depth) {
            const long columns = std::min(width, n - j), terms = std::min(depth, k - p);
            pack_panels<TERMS>(b.from(p, j), terms, columns, panels);
            Matrix strip;
            for (long i = 0; i < m; i += TILE_ROWS) {
                const long count = std::min(TILE_ROWS, m - i);
                if (a.column != 1 && i % STRIP == 0) strip = copy_words<TERMS>(a.from(i, p), std::min(STRIP, m - i), terms, room);
                const Matrix rows = a.column != 1 ? strip.from(i % STRIP, 0) : as_words<TERMS>(a.from(i, p), count, terms, room);
                float* sums = waiting + (k > depth ? i * width : 0);
                if constexpr (IS_FP32<Result>) sums = c + i * c_row + j;
                for (long q = 0; q < columns; q += PANEL)
                    times_panel<TERMS>(count, columns - q, terms, rows, panels + q * ceil_div(terms, TERMS), sums + q,
                                       IS_FP32<Result> ? c_row : width, add || p ? Output::add : Output::replace);
                if (!IS_FP32<Result> && p + depth >= k)
                    for (long r = 0; r < count; r++) convert(sums + r * width, columns, c + (i + r) * c_row + j);
            }
        }
}

// Multiplies TILE_ROWS rows of a weight by USED vectors of a panel, and adds the result to totals[TILE_ROWS, PANEL].
// Prefetches the weight's next rows meanwhile.
template <long USED, class T>
void streaming_tile(long words, Matrix weight, const float* panel, const T* next, float* totals) {
    constexpr long TERMS = TERMS_OF<T>;
    Vec sums[TILE_ROWS * USED] = {};
    long k = 0;
    do {
        __builtin_prefetch(next + k * TERMS * TILE_ROWS, 0, 2);
#pragma GCC unroll 24
        for (long n = 0; n < TILE_ROWS * USED; n++)
            sums[n] = accumulate<TERMS>(splat(weight(n / USED, k)), at(panel + k * PANEL + n % USED * LANES), sums[n]);
    } while (++k < words);
#pragma GCC unroll 24
    for (long n = 0; n < TILE_ROWS * USED; n++) at(totals + n / USED * PANEL + n % USED * LANES) += sums[n];
}

// Like `multiply`, bitwise, for the few tokens of a decoding step. Packs a, and reads the weight (b transposed) once.
template <class T, class Result>
void multiply_few(long m, long n, long k, Strided<T> a, Strided<T> weight, Result* c, long c_row) {
    constexpr long TERMS = TERMS_OF<T>;
    const long all_words = ceil_div(k, TERMS), depth = TERMS * block_size(all_words, MOST_WORDS);
    float *room = scratch(TILE_ROWS * MOST_WORDS + all_words * ceil_div(m, PANEL) * PANEL), *panels = room + TILE_ROWS * MOST_WORDS;
    pack_panels<TERMS>(a.transposed(), k, m, panels);
    for (long end = TILE_ROWS; end < n + TILE_ROWS; end += TILE_ROWS)
        for (long i = 0, j = std::min(end, n) - TILE_ROWS; i < m; i += PANEL) {
            float totals[TILE_ROWS * PANEL] = {};
            const auto tile = m - i > PANEL / 2 ? streaming_tile<VECTORS, T> : streaming_tile<VECTORS / 2, T>;
            for (long p = 0; p < k; p += depth) {
                const long terms = std::min(depth, k - p);
                tile(ceil_div(terms, TERMS), as_words<TERMS>(weight.from(j, p), TILE_ROWS, terms, room),
                     panels + i * all_words + p / TERMS * PANEL, &weight(j + TILE_ROWS, p * TILE_ROWS), totals);
            }
            for (long row = 0; row < std::min(PANEL, m - i); row++)
                for (long column = 0; column < TILE_ROWS; column++)
                    c[(i + row) * c_row + j + column] = narrow<Result>(totals[column * PANEL + row]);
        }
}

// Computes c[m, n] = a[m, k] @ b[k, n], or for an fp32 c += with `add`. a and b each have a stride of 1, and no size is 0.
template <class T, class Result>
void matmul(long threads, long m, long n, long k, const T* a, long a_row, long a_column, const T* b, long b_row,
            long b_column, Result* c, long add) {
    const Strided<T> left{a, a_row, a_column}, right{b, b_row, b_column};
    const long own_rows = TILE_ROWS * ceil_div(m, TILE_ROWS * threads), own_columns = PANEL * ceil_div(n, PANEL * threads);
    const bool has_few = m <= FEW_ROWS && b_row == 1 && !add;
    const bool by_rows = !has_few && (own_rows + PACKING_ROWS) * n < (m + PACKING_ROWS) * own_columns;
#pragma omp parallel for num_threads(threads) if (m * n * k > 1 << 20)
    for (long part = 0; part < threads; part++) {
        const long i = by_rows ? part * own_rows : 0, j = by_rows ? 0 : part * own_columns;
        if (has_few && n - j >= TILE_ROWS)
            multiply_few(m, std::min(own_columns, n - j), k, left, right.transposed().from(j, 0), c + j, n);
        else if (i < m && j < n)
            multiply(std::min(by_rows ? own_rows : m, m - i), std::min(by_rows ? n : own_columns, n - j), k,
                     left.from(i, 0), right.from(0, j), c + i * n + j, n, add);
    }
}
}  // namespace

EXPORT(matmul_float32_float32, matmul<float, float>)
EXPORT(matmul_bfloat16_float32, matmul<Bf16, float>)
EXPORT(matmul_bfloat16_bfloat16, matmul<Bf16, Bf16>)
EXPORT(has_bf16_dot, bool(HAS_DOT))
