// fp32 matmuls, blocked for the caches as in Goto and van de Geijn (2008).
#include <unistd.h>

#include "simd.h"

namespace {
constexpr long MOST_DEPTH = 640;             // TILE_ROWS rows of this length stay in L1
constexpr long STRIP = 8 * TILE_ROWS;        // rows of a transposed a, copied at once so that cache lines are read whole
constexpr long PACKING_ROWS = 24;            // packing b costs about as much as multiplying it by this many rows
constexpr long FEW_ROWS = 64;
// The size of a block of b: under half of L2. It changes no sum's order.
const long BLOCK_FLOATS = std::clamp(sysconf(_SC_LEVEL2_CACHE_SIZE), 512L << 10, 2L << 20) / 9;

void multiply(long m, long n, long k, Matrix a, Matrix b, float* c, long c_row, bool add) {
    const long depth = ceil_div(k, ceil_div(k, MOST_DEPTH));
    const long width = PANEL * ceil_div(ceil_div(n, PANEL), ceil_div(ceil_div(n, PANEL), std::max(1L, BLOCK_FLOATS / (depth * PANEL))));
    float *panels = scratch(depth * (width + STRIP) + LANES), *strip = panels + depth * width;
    for (long j = 0; j < n; j += width)
        for (long p = 0; p < k; p += depth) {
            const long columns = std::min(width, n - j), terms = std::min(depth, k - p);
            pack_panels(b.from(p, j), terms, columns, panels);
            for (long i = 0; i < m; i += TILE_ROWS) {
                Matrix rows = a.from(i, p);
                if (a.column != 1) {
                    for (long t = 0; i % STRIP == 0 && t < terms; t++)
                        for (long r = 0; r < std::min(STRIP, m - i); r += LANES) {
                            at(strip + t * STRIP + r) = load(&rows(r, t), m - i - r);
                            __builtin_prefetch(&rows(r + STRIP, t), 0, 2);
                        }
                    rows = {strip + i % STRIP, 1, STRIP};
                }
                for (long q = 0; q < columns; q += PANEL)
                    times_panel(std::min(TILE_ROWS, m - i), columns - q, terms, rows, panels + q * terms,
                                c + i * c_row + j + q, c_row, add || p ? Output::add : Output::replace);
            }
        }
}

// Multiplies TILE_ROWS rows of a weight by USED vectors of a panel, and adds the result to totals[TILE_ROWS, PANEL].
// Prefetches the weight's next rows meanwhile.
template <long USED>
void streaming_tile(long depth, Matrix weight, const float* panel, const float* next, float* totals) {
    Vec sums[TILE_ROWS * USED] = {};
    long k = 0;
    do {
        __builtin_prefetch(next + k * TILE_ROWS, 0, 2);
#pragma GCC unroll 24
        for (long n = 0; n < TILE_ROWS * USED; n++)
            sums[n] = fused(splat(weight(n / USED, k)), at(panel + k * PANEL + n % USED * LANES), sums[n]);
    } while (++k < depth);
#pragma GCC unroll 24
    for (long n = 0; n < TILE_ROWS * USED; n++) at(totals + n / USED * PANEL + n % USED * LANES) += sums[n];
}

// Like `multiply`, bitwise, for the few tokens of a decoding step. Packs a, and reads the weight (b transposed) once.
void multiply_few(long m, long n, long k, Matrix a, Matrix weight, float* c, long c_row) {
    const long depth = ceil_div(k, ceil_div(k, MOST_DEPTH));
    float* panels = scratch(k * ceil_div(m, PANEL) * PANEL);
    pack_panels(a.transposed(), k, m, panels);
    for (long end = TILE_ROWS; end < n + TILE_ROWS; end += TILE_ROWS)
        for (long i = 0, j = std::min(end, n) - TILE_ROWS; i < m; i += PANEL) {
            float totals[TILE_ROWS * PANEL] = {};
            const auto tile = m - i > PANEL / 2 ? streaming_tile<VECTORS> : streaming_tile<VECTORS / 2>;
            for (long p = 0; p < k; p += depth)
                tile(std::min(depth, k - p), weight.from(j, p), panels + i * k + p * PANEL,
                     &weight(j + TILE_ROWS, p * TILE_ROWS), totals);
            for (long row = 0; row < std::min(PANEL, m - i); row++)
                for (long column = 0; column < TILE_ROWS; column++)
                    c[(i + row) * c_row + j + column] = totals[column * PANEL + row];
        }
}
}  // namespace

// Computes c[m, n] = a[m, k] @ b[k, n], or += with `add`. Each of a and b has one stride of 1, and no size is 0.
extern "C" void matmul(long threads, long m, long n, long k, const float* a, long a_row, long a_column, const float* b,
                       long b_row, long b_column, float* c, long add) {
    const Matrix left{a, a_row, a_column}, right{b, b_row, b_column};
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
