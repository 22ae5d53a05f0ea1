// Matmuls of fp32 or bf16 with fp32 sums, blocked for the caches as in Goto and van de Geijn (2008).
#include <unistd.h>

#include "tiles.h"

namespace {
constexpr long MOST_WORDS = 640;  // TILE_ROWS rows of this length stay in L1
constexpr long MOST_ROWS = 1200, MOST_COLUMNS = 2048;  // of a block of c, whose sums and transposed a stay in L3
constexpr long PACKING_ROWS = 24;  // packing b costs about as much as multiplying it by this many rows
constexpr long FEW_ROWS = 64;
// The size of a block of b: under half of L2. It changes no sum's order.
const long BLOCK_WORDS = std::clamp(sysconf(_SC_LEVEL2_CACHE_SIZE), 512L << 10, 2L << 20) / 9;

// Returns the size of the fewest equal blocks, of at most `most` each, that cover `count`.
long block_size(long count, long most) { return ceil_div(count, ceil_div(count, most)); }

// Returns the floats that a tile of a takes when packed, with room for the last whole vector that is stored.
long tile_floats(long words) { return TILE_ROWS * (words + LANES); }

// Copies a transposed a[rows, depth] into tiles of [words, TILE_ROWS], so that the micro-kernel reads it in order.
template <long TERMS, class T>
void pack_tiles(Strided<T> a, long rows, long depth, float* tiles) {
    const long stride = tile_floats(ceil_div(depth, TERMS));
    for (long k = 0; k < depth; k += TERMS) {
        float* place = tiles + k / TERMS * TILE_ROWS;  // the next word overwrites the lanes past TILE_ROWS
        for (long i = 0; i < rows; i += TILE_ROWS, place += stride) {
            at(place) = words_across<TERMS>(a.from(i, k).transposed(), depth - k, rows - i, Order::in_memory);
            for (long term = 0; term < TERMS; term++) __builtin_prefetch(&a(i, k + 2 * TERMS + term), 0, 2);
        }
    }
}

// Asks for the columns [first, end) of a tile's contiguous rows.
template <class T>
void prefetch_tile(Strided<T> rows, long first, long end) {
    for (long r = 0; r < TILE_ROWS; r++)
        for (long column = first; column < end; column += 64 / sizeof(T)) __builtin_prefetch(&rows(r, column), 0, 2);
}

// Computes one block of c, of at most MOST_ROWS by MOST_COLUMNS.
template <class T, class Result>
void multiply_block(long m, long n, long k, Strided<T> a, Strided<T> b, Result* c, long c_row, bool add) {
    constexpr long TERMS = TERMS_OF<T>;
    const long words = block_size(ceil_div(k, TERMS), MOST_WORDS), depth = words * TERMS;
    const long width = PANEL * block_size(ceil_div(n, PANEL), std::max(1L, BLOCK_WORDS / (words * PANEL)));
    // A bf16 result is rounded once, so its sums wait in fp32 until the last block of terms.
    const long padded = ceil_div(n, PANEL) * PANEL, waiting_rows = IS_FP32<Result> ? 0 : k > depth ? m : TILE_ROWS;
    const bool is_transposed = a.column != 1;
    const long room_floats = tile_floats(words) * (is_transposed ? ceil_div(m, TILE_ROWS) : 1);
    float* panels = scratch(words * width + waiting_rows * padded + room_floats);
    float *waiting = panels + words * width, *room = waiting + waiting_rows * padded;
    for (long p = 0; p < k; p += depth) {
        const long terms = std::min(depth, k - p), used_words = ceil_div(terms, TERMS);
        if (is_transposed) pack_tiles<TERMS>(a.from(0, p), m, terms, room);
        for (long j = 0; j < n; j += width) {
            const long columns = std::min(width, n - j), sums_row = IS_FP32<Result> ? c_row : columns;
            const long share = ceil_div(terms, 32 * ceil_div(columns, PANEL)) * 32;  // of the next tile, for each panel
            pack_panels<TERMS>(b.from(p, j), terms, columns, panels);
            for (long i = 0; i < m; i += TILE_ROWS) {
                const long count = std::min(TILE_ROWS, m - i);
                const bool is_rounded = !IS_FP32<Result> && p + depth >= k;
                const Matrix rows = is_transposed ? Matrix{room + i / TILE_ROWS * tile_floats(used_words), 1, TILE_ROWS}
                                                  : as_words<TERMS>(a.from(i, p), count, terms, room);
                float* sums = waiting + (k > depth ? j * m + i * columns : 0);
                if constexpr (IS_FP32<Result>) sums = c + i * c_row + j;
                for (long q = 0, next = 0; q < columns; q += PANEL, next += share) {
                    if (!is_transposed) prefetch_tile(a.from(i + TILE_ROWS, p), next, std::min(terms, next + share));
                    if (is_rounded) prefetch_tile(Strided<Result>{c, c_row, 1}.from(i, j), q, q + PANEL);
                    times_panel<TERMS>(count, columns - q, terms, rows, panels + q * used_words, sums + q, sums_row,
                                       add || p ? Output::add : Output::replace);
                }
                if (is_rounded)
                    for (long r = 0; r < count; r++) convert(sums + r * sums_row, columns, c + (i + r) * c_row + j);
            }
        }
    }
}

template <class T, class Result>
void multiply(long m, long n, long k, Strided<T> a, Strided<T> b, Result* c, long c_row, bool add) {
    const long rows = TILE_ROWS * block_size(ceil_div(m, TILE_ROWS), MOST_ROWS / TILE_ROWS);
    const long columns = PANEL * block_size(ceil_div(n, PANEL), MOST_COLUMNS / PANEL);
    for (long i = 0; i < m; i += rows)
        for (long j = 0; j < n; j += columns)
            multiply_block(std::min(rows, m - i), std::min(columns, n - j), k, a.from(i, 0), b.from(0, j), c + i * c_row + j,
                           c_row, add);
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
    for (long end = TILE_ROWS; end < n + TILE_ROWS; end += TILE_ROWS) {
        const long j = std::min(end, n) - TILE_ROWS;
        float totals[TILE_ROWS * FEW_ROWS];  // a tile for each panel
        std::fill_n(totals, TILE_ROWS * PANEL * ceil_div(m, PANEL), 0.f);
        for (long p = 0; p < k; p += depth) {
            const long terms = std::min(depth, k - p);
            const Matrix rows = as_words<TERMS>(weight.from(j, p), TILE_ROWS, terms, room);
            for (long i = 0; i < m; i += PANEL) {
                const auto tile = m - i > PANEL / 2 ? streaming_tile<VECTORS, T> : streaming_tile<VECTORS / 2, T>;
                tile(ceil_div(terms, TERMS), rows, panels + i * all_words + p / TERMS * PANEL,
                     &weight(j + TILE_ROWS, p * TILE_ROWS), totals + i * TILE_ROWS);
            }
        }
        for (long i = 0; i < m; i++)
            for (long column = 0; column < TILE_ROWS; column++)
                c[i * c_row + j + column] = narrow<Result>(totals[(i / PANEL * TILE_ROWS + column) * PANEL + i % PANEL]);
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
