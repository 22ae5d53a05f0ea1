// Causal attention over a pack's segments, with a sliding window and an optional softcap, in fp32.
// Tensors are contiguous [tokens, heads, head_dim]. In the code, `width` is head_dim and `key_heads` the KV heads.
//
// Scores are kept as [keys, PANEL queries], so a softmax runs down the columns and the keys need no copy.
// Every sum runs over the keys in order, so a token's result does not depend on how its context is split in segments.
#include "simd.h"

namespace {
constexpr long CHUNK = 16 * TILE_ROWS;  // keys whose scores stay in L1

// Computes tanh. Near 0 it uses the Taylor series, since 1 - small would cancel.
Vec tanh_of(Vec x) {
    const Vec small = exp_of(x > 0 ? -2.f * x : 2.f * x), size = (1.f - small) / (1.f + small), square = x * x;
    const Vec series = x + x * square * (-1.f / 3 + square * (2.f / 15 - square * (17.f / 315)));
    return square < 0.02f ? series : x > 0 ? size : -size;
}

struct Segment {
    long start, length, parent, position;  // parent is -1 for none; position is its first token's
};
struct Keys {
    long row, count, position;
};

// A panel of queries: up to PANEL (token, head) pairs of one segment that share a KV head.
struct Queries {
    const Segment* segments;
    long segment, first, heads, group, key_head, window;
    float softcap;  // 0 is none

    long count() const { return std::min(PANEL, segments[segment].length * group - first); }
    long position(long q) const { return segments[segment].position + (first + std::min(q, count() - 1)) / group; }
    long index(long q) const {
        return (segments[segment].start + (first + q) / group) * heads + key_head * group + (first + q) % group;
    }

    // Returns the keys that any of these queries attends to, in chunks and in order.
    std::vector<Keys> keys() const {
        std::vector<Keys> chunks;
        for (long s = segment; s >= 0; s = segments[s].parent) {
            const long seen = std::min(segments[s].length, position(PANEL) + 1 - segments[s].position);
            const long hidden = position(0) + 1 - window - segments[s].position;
            for (long k = (seen - 1) / CHUNK * CHUNK; k >= 0 && std::min(k + CHUNK, seen) > hidden; k -= CHUNK)
                chunks.push_back({segments[s].start + k, std::min(CHUNK, seen - k), segments[s].position + k});
        }
        return {chunks.rbegin(), chunks.rend()};
    }

    // Copies these queries' vectors from a tensor, times a factor, as rows[count, width] and as columns[width, PANEL].
    void gather(const float* tensor, long width, float factor, float* rows, float* columns) const {
        for (long q = 0; q < count(); q++) {
            const float* from = tensor + index(q) * width;
            for (long d = 0; d < width; d++) rows[q * width + d] = from[d] * factor;
        }
        pack_panels({rows, 1, width}, width, count(), columns);
    }

    // Copies `columns` back to these queries' places in a tensor. Overwrites `rows`.
    void scatter(const float* columns, long width, float* rows, float* tensor) const {
        pack_panels({columns, 1, PANEL}, PANEL, width, rows);
        for (long q = 0; q < count(); q++)
            for (long d = 0; d < width; d += PANEL)
                std::memcpy(tensor + index(q) * width + d, rows + (d + q) * PANEL, 4 * std::min(PANEL, width - d));
    }

    // Computes scores[keys, PANEL], softcapped, with -infinity where a key is masked.
    void score(Keys keys, Matrix k, long width, const float* columns, float* scores) const {
        times_panel(keys.count, PANEL, width, k.from(keys.row, 0), columns, scores, PANEL, Output::replace);
        for (long n = 0; softcap && n < keys.count * PANEL; n += LANES)
            at(scores + n) = tanh_of(at(scores + n) / softcap) * softcap;
        for (long key = 0; key < std::min(keys.count, position(PANEL) + 1 - window - keys.position); key++) {
            const long seeing = std::max(0L, (keys.position + key + window - segments[segment].position) * group - first);
            std::fill(scores + key * PANEL + seeing, scores + key * PANEL + count(), -INFINITY);
        }
        for (long key = std::max(0L, position(0) + 1 - keys.position); key < keys.count; key++) {
            const long earlier = (keys.position + key - segments[segment].position) * group - first;
            std::fill_n(scores + key * PANEL, earlier, -INFINITY);
        }
    }
};

std::vector<Queries> all_queries(const Segment* segments, long count, long heads, long key_heads, long window,
                                 float softcap) {
    std::vector<Queries> panels;
    for (long head = 0; head < key_heads; head++)
        for (long s = 0; s < count; s++)
            for (long first = 0; first < segments[s].length * (heads / key_heads); first += PANEL)
                panels.push_back({segments, s, first, heads, heads / key_heads, head, window, softcap});
    return panels;
}
}  // namespace

// Computes `out`, and statistics[tokens, heads, 2]: each query's largest score, and 1 over its sum of exponentials.
extern "C" void attention(long threads, const Segment* segments, long count, long heads, long key_heads, long width,
                          long window, float scale, float softcap, const float* q, const float* k, const float* v,
                          float* out, float* statistics) {
    const std::vector<Queries> panels = all_queries(segments, count, heads, key_heads, window, softcap);
    const long size = ceil_div(width, PANEL) * PANEL * PANEL;
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (const Queries& queries : panels) {
        const std::vector<Keys> chunks = queries.keys();
        const Matrix keys{k + queries.key_head * width, key_heads * width, 1}, values{v + queries.key_head * width, keys.row, 1};
        const long earliest = chunks[0].position;
        float *rows = scratch(3 * size + (queries.position(PANEL) + 1 - earliest) * PANEL), *columns = rows + size;
        float *sums = columns + size, *scores = sums + size;
        queries.gather(q, width, scale, rows, columns);
        Vec most[VECTORS], total[VECTORS] = {};
        for (Vec& one : most) one = splat(-INFINITY);
        for (const Keys& chunk : chunks) {
            float* own = scores + (chunk.position - earliest) * PANEL;
            queries.score(chunk, keys, width, columns, own);
            for (long key = 0; key < chunk.count; key++)
                for (long n = 0; n < VECTORS; n++) most[n] = larger(most[n], at(own + key * PANEL + n * LANES));
        }
        for (const Keys& chunk : chunks) {
            float* own = scores + (chunk.position - earliest) * PANEL;
            for (long key = 0; key < chunk.count; key++)
                for (long n = 0; n < VECTORS; n++) {
                    Vec& score = at(own + key * PANEL + n * LANES);
                    total[n] += score = exp_of(score - most[n]);
                }
            times_panel(width, PANEL, chunk.count, values.from(chunk.row, 0).transposed(), own, sums, PANEL,
                        chunk.position > earliest ? Output::resume : Output::replace);
        }
        for (Vec& one : total) one = 1.f / one;
        for (long n = 0; n < width * VECTORS; n++) at(sums + n * LANES) *= total[n % VECTORS];
        queries.scatter(sums, width, rows, out);
        for (long n = 0; n < queries.count(); n++) {
            statistics[2 * queries.index(n)] = most[n / LANES][n % LANES];
            statistics[2 * queries.index(n) + 1] = total[n / LANES][n % LANES];
        }
    }
}

// Computes dq, and dk and dv in parts: [parts, tokens, key_heads, width], which the caller zeroes and then sums.
// A part takes every parts-th panel, so that threads need no lock and the order of the sums is fixed.
extern "C" void attention_backward(long threads, const Segment* segments, long count, long heads, long key_heads,
                                   long width, long window, float scale, float softcap, const float* q, const float* k,
                                   const float* v, const float* out, const float* statistics, const float* d_out,
                                   float* dq, float* dk, float* dv, long parts, long part_size) {
    const std::vector<Queries> panels = all_queries(segments, count, heads, key_heads, window, softcap);
    const long size = ceil_div(width, PANEL) * PANEL * PANEL, per_head = panels.size() / key_heads, stride = key_heads * width;
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (long task = 0; task < key_heads * parts; task++) {
        const long head = task / parts, part = task % parts;
        const Matrix keys{k + head * width, stride, 1}, values{v + head * width, stride, 1};
        float *rows = scratch(6 * size + 2 * CHUNK * PANEL), *q_columns = rows + size, *q_panels = rows + 2 * size;
        float *d_columns = rows + 3 * size, *d_panels = rows + 4 * size, *dq_columns = rows + 5 * size;
        float *p = rows + 6 * size, *d_scores = p + CHUNK * PANEL;
        for (long panel = part; panel < per_head; panel += parts) {
            const Queries& queries = panels[head * per_head + panel];
            const long used = queries.count();
            queries.gather(q, width, scale, rows, q_columns);
            pack_panels({rows, width, 1}, used, width, q_panels);
            queries.gather(d_out, width, 1, rows, d_columns);
            pack_panels({rows, width, 1}, used, width, d_panels);
            queries.gather(out, width, 1, rows, dq_columns);
            Vec most[VECTORS] = {}, inverse[VECTORS] = {}, mean[VECTORS] = {};  // mean is sum(p * dp)
            for (long n = 0; n < width * VECTORS; n++)
                mean[n % VECTORS] = fused(at(dq_columns + n * LANES), at(d_columns + n * LANES), mean[n % VECTORS]);
            for (long n = 0; n < used; n++) {
                most[n / LANES][n % LANES] = statistics[2 * queries.index(n)];
                inverse[n / LANES][n % LANES] = statistics[2 * queries.index(n) + 1];
            }
            const std::vector<Keys> chunks = queries.keys();
            const long earliest = chunks[0].position;
            for (const Keys& chunk : chunks) {
                queries.score(chunk, keys, width, q_columns, p);
                times_panel(chunk.count, PANEL, width, values.from(chunk.row, 0), d_columns, d_scores, PANEL, Output::replace);
                for (long key = 0; key < chunk.count; key++)
                    for (long n = 0; n < VECTORS; n++) {
                        Vec &share = at(p + key * PANEL + n * LANES), &slope = at(d_scores + key * PANEL + n * LANES);
                        const Vec score = share;
                        share = exp_of(score - most[n]) * inverse[n];
                        slope = share * (slope - mean[n]);
                        if (softcap) slope *= larger(1.f - (score / softcap) * (score / softcap), Vec{});  // 0 if masked
                    }
                times_panel(width, PANEL, chunk.count, keys.from(chunk.row, 0).transposed(), d_scores, dq_columns, PANEL,
                            chunk.position > earliest ? Output::resume : Output::replace);
                for (long d = 0; d < width; d += PANEL) {
                    const long place = part * part_size + chunk.row * stride + head * width + d;
                    times_panel(chunk.count, width - d, used, {p, PANEL, 1}, d_panels + d * used, dv + place, stride, Output::add);
                    times_panel(chunk.count, width - d, used, {d_scores, PANEL, 1}, q_panels + d * used, dk + place, stride, Output::add);
                }
            }
            for (long n = 0; n < width * PANEL; n++) dq_columns[n] *= scale;
            queries.scatter(dq_columns, width, rows, dq);
        }
    }
}
