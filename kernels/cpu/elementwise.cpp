// Activations, RoPE, the head's log-softmax, AdamW and the gradient norm on contiguous tensors, computed in fp32.
// Each is one pass through memory. The forwards of SwiGLU and RoPE round where the unfused PyTorch operations do.
#include "simd.h"

namespace {
constexpr long SMALL = 1 << 14;  // up to this many elements, waking other threads does not pay

Vec sigmoid(Vec x) {
    const Vec small = exp_of(x > 0 ? -x : x);
    return (x > 0 ? splat(1) : small) / (1.f + small);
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

template <class T>
void swiglu(long threads, long count, const T* gate, const T* up, T* y) {
#pragma omp parallel for num_threads(threads) if (count > SMALL)
    for (long i = 0; i < count; i += LANES) {
        const Vec g = load(gate + i, count - i);
        store(y + i, count - i, rounded<T>(g * sigmoid(g)) * load(up + i, count - i));
    }
}

template <class T>
void swiglu_backward(long threads, long count, const T* gate, const T* up, const T* dy, T* d_gate, T* d_up) {
#pragma omp parallel for num_threads(threads) if (count > SMALL)
    for (long i = 0; i < count; i += LANES) {
        const Vec g = load(gate + i, count - i), s = sigmoid(g), slope = load(dy + i, count - i);
        store(d_gate + i, count - i, slope * load(up + i, count - i) * s * (1.f + g * (1.f - s)));
        store(d_up + i, count - i, slope * (g * s));
    }
}

// Computes x * sigmoid(linear * x + cubic * x^3), which is SiLU or GELU's tanh form.
template <class T>
void activation(long threads, long count, float linear, float cubic, const T* x, T* y) {
#pragma omp parallel for num_threads(threads) if (count > SMALL)
    for (long i = 0; i < count; i += LANES) {
        const Vec value = load(x + i, count - i);
        store(y + i, count - i, value * sigmoid(value * (linear + cubic * value * value)));
    }
}

template <class T>
void activation_backward(long threads, long count, float linear, float cubic, const T* x, const T* dy, T* dx) {
#pragma omp parallel for num_threads(threads) if (count > SMALL)
    for (long i = 0; i < count; i += LANES) {
        const Vec value = load(x + i, count - i), curved = cubic * value * value, s = sigmoid(value * (linear + curved));
        store(dx + i, count - i, load(dy + i, count - i) * s * (1.f + value * (1.f - s) * (linear + 3.f * curved)));
    }
}

// Applies RoPE, or with `backward` its transpose.
// x: [tokens, heads, head_dim]. cos, sin: [tokens, head_dim]. `rows` counts the tokens, and `width` is head_dim.
template <class T, class Angle>
void rope(long threads, long rows, long heads, long width, const T* x, const Angle* cos, const Angle* sin, long backward, T* y) {
    const long half = width / 2;
#pragma omp parallel for num_threads(threads) if (rows * heads * width > SMALL)
    for (long n = 0; n < rows * heads; n++)
        for (long side = 0; side < 2; side++) {
            const T *own = x + n * width + side * half, *other = x + n * width + (1 - side) * half;
            const Angle *c = cos + n / heads * width + side * half, *s = sin + n / heads * width + (side ^ backward) * half;
            const float sign = side == backward ? -1 : 1;
            for (long i = 0, left = half; i < half; i += LANES, left -= LANES) {
                const Vec kept = rounded<Angle>(load(own + i, left) * load(c + i, left));
                const Vec turned = rounded<Angle>(sign * load(other + i, left) * load(s + i, left));
                store(y + n * width + side * half + i, left, kept + turned);
            }
        }
}

// Computes the log-softmax at each token's target, and overwrites the logits: [tokens, vocabulary].
void target_logprobs(long threads, long rows, long vocabulary, float* logits, const long* targets, float* logprobs) {
#pragma omp parallel for num_threads(threads) if (rows * vocabulary > SMALL)
    for (long n = 0; n < rows; n++) {
        float* row = logits + n * vocabulary;
        const float most = largest(row, vocabulary), shifted = row[targets[n]] - most;
        logprobs[n] = shifted - std::log(exponentiate(row, vocabulary, most));
    }
}

// Computes upstream * (onehot(target) - softmax), and overwrites the logits. `gradient` may be their own memory.
template <class T>
void logit_gradient(long threads, long rows, long vocabulary, float* logits, const long* targets, const float* upstream,
                    T* gradient) {
#pragma omp parallel for num_threads(threads) if (rows * vocabulary > SMALL)
    for (long n = 0; n < rows; n++) {
        float* row = logits + n * vocabulary;
        const double total = exponentiate(row, vocabulary, largest(row, vocabulary));
        const float factor = -upstream[n] / total, at_target = upstream[n] * (1 - row[targets[n]] / total);
        for (long i = 0; i < vocabulary; i += LANES)
            store(gradient + n * vocabulary + i, vocabulary - i, load(row + i, vocabulary - i) * factor);
        gradient[n * vocabulary + targets[n]] = narrow<T>(at_target);
    }
}

// Sums the squares in fp64. Each chunk of `run` values gives one partial sum, so the thread count changes no order.
template <class T>
void sums_of_squares(long threads, long count, long run, const T* x, double* sums) {
#pragma omp parallel for num_threads(threads) if (count > run)
    for (long start = 0; start < count; start += run) {
        double sum = 0;
#pragma omp simd reduction(+ : sum) simdlen(16)
        for (long i = start; i < std::min(count, start + run); i++) sum += double(widen(x[i])) * widen(x[i]);
        sums[start / run] = sum;
    }
}

// Applies one update, and writes the number of weights that changed to `changed`.
// `settings` holds the gradient's scale, 1 - lr * decay, 1 - beta1, beta2, 1 - beta2, lr over the first moment's bias
// correction, the square root of the second moment's, and epsilon.
// A bf16 weight's `remainder` is the rest of its fp32 value, as in ops/adamw.py.
template <class T>
void adamw(long threads, long count, T* weight, int16_t* remainder, const T* gradient, float* mean, float* mean_square,
           const float* settings, long* changed) {
    const float scale = settings[0], kept = settings[1], fresh = settings[2], beta2 = settings[3], fresh2 = settings[4];
    const float size = settings[5], correction = settings[6], eps = settings[7];
    long total = 0;
#pragma omp parallel for simd num_threads(threads) reduction(+ : total) if (parallel : count > SMALL)
    for (long i = 0; i < count; i++) {
        const float g = widen(gradient[i]) * scale, stored = widen(weight[i]);
        const float before = IS_FP32<T> ? stored : __builtin_bit_cast(float, bits_of(stored) + remainder[i]);
        mean[i] = std::fma(fresh, g - mean[i], mean[i]);
        mean_square[i] = std::fma(fresh2 * g, g, mean_square[i] * beta2);
        const float after = before * kept - size * mean[i] / (std::sqrt(mean_square[i]) / correction + eps);
        if constexpr (IS_FP32<T>) {
            weight[i] = after;
        } else {
            weight[i] = Bf16((bits_of(after) + 0x8000) >> 16);
            remainder[i] = int16_t(bits_of(after));
        }
        total += widen(weight[i]) != stored;
    }
    *changed = total;
}
}  // namespace

EXPORT_FOR_BOTH_DTYPES(swiglu)
EXPORT_FOR_BOTH_DTYPES(swiglu_backward)
EXPORT_FOR_BOTH_DTYPES(activation)
EXPORT_FOR_BOTH_DTYPES(activation_backward)
EXPORT(rope_float32_float32, rope<float, float>)
EXPORT(rope_bfloat16_bfloat16, rope<Bf16, Bf16>)
EXPORT(rope_bfloat16_float32, rope<Bf16, float>)
EXPORT(target_logprobs_float32, target_logprobs)
EXPORT_FOR_BOTH_DTYPES(logit_gradient)
EXPORT_FOR_BOTH_DTYPES(sums_of_squares)
EXPORT_FOR_BOTH_DTYPES(adamw)
