// RMSNorm on contiguous [tokens, hidden], bitwise equal to ../rms_norm.cu.
#include "simd.h"

namespace {
constexpr long SUM_LANES = 2048, TILE = 32;

// Averages term(i) over the hidden dimension, in the order of ../norm.cuh.
template <class Term>
float row_mean(long hidden, Term term) {
    float first[SUM_LANES + 1], second[SUM_LANES / 2 + 1];
    float *lanes = first, *halved = second;
    long count = std::min(hidden, SUM_LANES);
    for (long i = 0; i < count; i++) lanes[i] = term(i);
    for (long start = SUM_LANES; start < hidden; start += SUM_LANES)
        for (long i = 0; i < std::min(SUM_LANES, hidden - start); i++) lanes[i] += term(start + i);
    for (; count > 1; std::swap(lanes, halved)) {
        lanes[count] = 0;
        count = (count + 1) / 2;
#pragma omp simd
        for (long i = 0; i < count; i++) halved[i] = lanes[2 * i] + lanes[2 * i + 1];
    }
    return (lanes[0] + 0.f) / hidden;
}

// Returns the normalized input as the weight multiplies it.
template <class T>
float as_multiplied(float normalized, bool round_first) {
    return round_first ? rounded<T>(normalized) : normalized;
}

template <class T>
void rms_norm(long threads, long rows, long hidden, const T* x, const float* scale, float eps, long round_first, T* y,
              float* rstd) {
#pragma omp parallel for num_threads(threads) if (rows > TILE)
    for (long row = 0; row < rows; row++) {
        const T* in = x + row * hidden;
        const float mean_square = row_mean(hidden, [&](long i) { return widen(in[i]) * widen(in[i]); });
        const float factor = rstd[row] = 1.f / std::sqrt(mean_square + eps);
#pragma omp simd
        for (long i = 0; i < hidden; i++)
            y[row * hidden + i] = narrow<T>(as_multiplied<T>(widen(in[i]) * factor, round_first) * scale[i]);
    }
}

// Computes dx, and leaves the weight's gradient in the first row of `sums`: [tiles, hidden], zeroed by the caller.
template <class T>
void rms_norm_backward(long threads, long rows, long hidden, const T* dy, const T* x, const float* scale,
                       const float* rstd, long round_first, T* dx, float* sums) {
#pragma omp parallel for num_threads(threads) if (rows > TILE)
    for (long first = 0; first < rows; first += TILE)
        for (long row = first; row < std::min(rows, first + TILE); row++) {
            const T *in = x + row * hidden, *slope = dy + row * hidden;
            const float factor = rstd[row];
            const float mean = row_mean(hidden, [&](long i) { return widen(slope[i]) * scale[i] * (widen(in[i]) * factor); });
#pragma omp simd
            for (long i = 0; i < hidden; i++) {
                const float normalized = widen(in[i]) * factor;
                sums[first / TILE * hidden + i] += widen(slope[i]) * as_multiplied<T>(normalized, round_first);
                dx[row * hidden + i] = narrow<T>((widen(slope[i]) * scale[i] - normalized * mean) * factor);
            }
        }
    for (long step = 1; step < ceil_div(rows, TILE); step *= TILE)
        for (long tile = 0; tile < ceil_div(rows, TILE); tile += step)
            if (const long first = tile - tile % (step * TILE); first != tile)
                for (long i = 0; i < hidden; i++) sums[first * hidden + i] += sums[tile * hidden + i];
}
}  // namespace

EXPORT_FOR_BOTH_DTYPES(rms_norm)
EXPORT_FOR_BOTH_DTYPES(rms_norm_backward)
