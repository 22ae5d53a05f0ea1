// SwiGLU, RoPE, the head's log-softmax, AdamW and the gradient norm on contiguous fp32, each one pass through memory.
#include "simd.h"

namespace {
constexpr long SMALL = 1 << 14;  // up to this many elements, waking other threads does not pay

Vec sigmoid(Vec x) {
    const Vec small = exp_of(x > 0 ? -x : x);
    return (x > 0 ? splat(1) : small) / (1.f + small);
}

float largest(const float* row, long count) {
    Vec most = splat(-INFINITY);
    for (long i = 0; i < count; i += LANES) most = larger(most, load(row + i, count - i, -INFINITY));
    return *std::max_element(&most[0], &most[0] + LANES);
}

// Replaces each value by exp(value - most), and returns their sum. Short chunks are summed in fp32, their sums in fp64.
double exponentiate(float* row, long count, float most) {
    double total = 0;
    for (long start = 0; start < count; start += 32 * LANES) {
        Vec sum = {};
        for (long i = start; i < std::min(count, start + 32 * LANES); i += LANES) {
            const Vec values = exp_of(load(row + i, count - i, -INFINITY) - most);
            store(row + i, count - i, values);
            sum += values;
        }
        for (long lane = 0; lane < LANES; lane++) total += sum[lane];
    }
    return total;
}
}  // namespace

extern "C" void swiglu(long threads, long count, const float* gate, const float* up, float* y) {
#pragma omp parallel for num_threads(threads) if (count > SMALL)
    for (long i = 0; i < count; i += LANES) {
        const Vec g = load(gate + i, count - i);
        store(y + i, count - i, g * sigmoid(g) * load(up + i, count - i));
    }
}

extern "C" void swiglu_backward(long threads, long count, const float* gate, const float* up, const float* dy,
                                float* d_gate, float* d_up) {
#pragma omp parallel for num_threads(threads) if (count > SMALL)
    for (long i = 0; i < count; i += LANES) {
        const Vec g = load(gate + i, count - i), s = sigmoid(g), slope = load(dy + i, count - i);
        store(d_gate + i, count - i, slope * load(up + i, count - i) * s * (1.f + g * (1.f - s)));
        store(d_up + i, count - i, slope * (g * s));
    }
}

// Applies RoPE, or with `backward` its transpose.
// x: [tokens, heads, head_dim]. cos, sin: [tokens, head_dim]. `rows` counts the tokens, and `width` is head_dim.
extern "C" void rope(long threads, long rows, long heads, long width, const float* x, const float* cos, const float* sin,
                     long backward, float* y) {
    const long half = width / 2;
#pragma omp parallel for num_threads(threads) if (rows * heads * width > SMALL)
    for (long n = 0; n < rows * heads; n++) {
        const float *in = x + n * width, *c = cos + n / heads * width, *s = sin + n / heads * width;
        const float *first = backward ? s + half : s, *second = backward ? s : s + half, sign = backward ? -1 : 1;
#pragma omp simd
        for (long i = 0; i < half; i++) {
            y[n * width + i] = in[i] * c[i] - sign * in[half + i] * first[i];
            y[n * width + half + i] = in[half + i] * c[half + i] + sign * in[i] * second[i];
        }
    }
}

// Computes the log-softmax at each token's target, and overwrites the logits: [tokens, vocabulary].
extern "C" void target_logprobs(long threads, long rows, long vocabulary, float* logits, const long* targets, float* logprobs) {
#pragma omp parallel for num_threads(threads) if (rows * vocabulary > SMALL)
    for (long n = 0; n < rows; n++) {
        float* row = logits + n * vocabulary;
        const float most = largest(row, vocabulary), shifted = row[targets[n]] - most;
        logprobs[n] = shifted - std::log(exponentiate(row, vocabulary, most));
    }
}

// Replaces the logits by upstream * (onehot(target) - softmax).
extern "C" void logit_gradient(long threads, long rows, long vocabulary, float* logits, const long* targets,
                               const float* upstream) {
#pragma omp parallel for num_threads(threads) if (rows * vocabulary > SMALL)
    for (long n = 0; n < rows; n++) {
        float* row = logits + n * vocabulary;
        const double total = exponentiate(row, vocabulary, largest(row, vocabulary));
        const float factor = -upstream[n] / total, at_target = upstream[n] * (1 - row[targets[n]] / total);
        for (long i = 0; i < vocabulary; i++) row[i] *= factor;
        row[targets[n]] = at_target;
    }
}

// Sums the squares in fp64. Each chunk of `run` values gives one partial sum, so the thread count changes no order.
extern "C" void sums_of_squares(long threads, long count, long run, const float* x, double* sums) {
#pragma omp parallel for num_threads(threads) if (count > run)
    for (long start = 0; start < count; start += run) {
        double sum = 0;
#pragma omp simd reduction(+ : sum) simdlen(16)
        for (long i = start; i < std::min(count, start + run); i++) sum += double(x[i]) * x[i];
        sums[start / run] = sum;
    }
}

// Applies one update, and writes the number of weights that changed to `changed`.
// `settings` holds the gradient's scale, 1 - lr * decay, 1 - beta1, beta2, 1 - beta2, lr over the first moment's bias
// correction, the square root of the second moment's, and epsilon.
extern "C" void adamw(long threads, long count, float* weight, const float* gradient, float* mean, float* mean_square,
                      const float* settings, long* changed) {
    const float scale = settings[0], kept = settings[1], fresh = settings[2], beta2 = settings[3], fresh2 = settings[4];
    const float size = settings[5], correction = settings[6], eps = settings[7];
    long total = 0;
#pragma omp parallel for simd num_threads(threads) reduction(+ : total) if (parallel : count > SMALL)
    for (long i = 0; i < count; i++) {
        const float g = gradient[i] * scale, before = weight[i];
        mean[i] = std::fma(fresh, g - mean[i], mean[i]);
        mean_square[i] = std::fma(fresh2 * g, g, mean_square[i] * beta2);
        weight[i] = before * kept - size * mean[i] / (std::sqrt(mean_square[i]) / correction + eps);
        total += weight[i] != before;
    }
    *changed = total;
}
