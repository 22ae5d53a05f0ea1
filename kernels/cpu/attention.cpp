// Causal attention over a pack's segments, with a sliding window and an optional softcap.
// Tensors are contiguous [tokens, heads, head_dim]. In the code, `width` is head_dim and `key_heads` the KV heads.
//
// Scores are kept as [keys, PANEL queries], so a softmax runs down the columns and the keys need no copy.
// Every sum runs over the keys in order, so a token's result does not depend on how its context is split in segments.
// A dot product of bf16 takes the probabilities and their gradients rounded, as FlashAttention does.
#include "tiles.h"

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
    long query_start, queries;             // only its last `queries` tokens have one, from that row of q
};
struct Keys {
    long row, count, position;
};

// Returns the floats of scratch for a panel of queries, or for a chunk of keys as words.
long panel_size(long width) { return ceil_div(width, PANEL) * PANEL * PANEL; }
long chunk_size(long width) { return ceil_div(width, PANEL) * PANEL * CHUNK; }

// A panel of queries: up to PANEL (token, head) pairs of one segment that share a KV head.
struct Queries {
    const Segment* segments;
    long segment, first, heads, group, key_head, window;
    float scale, softcap;  // a softcap of 0 is none

    long count() const { return std::min(PANEL, segments[segment].length * group - first); }
    long position(long q) const { return segments[segment].position + (first + std::min(q, count() - 1)) / group; }
    long index(long q) const {
        const Segment& own = segments[segment];
        const long row = own.query_start + (first + q) / group - (own.length - own.queries);
        return row * heads + key_head * group + (first + q) % group;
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

    // Copies these queries' vectors from a tensor, as rows[count, width].
    template <class T>
    Matrix gather(const T* tensor, long width, float* rows) const {
        for (long q = 0; q < count(); q++) convert(tensor + index(q) * width, width, rows + q * width);
        return {rows, width, 1};
    }

    // Copies columns[width, PANEL] back to these queries' places in a tensor. Overwrites `rows`.
    template <class T>
    void scatter(const float* columns, long width, float* rows, T* tensor) const {
        pack_panels<1>(Matrix{columns, 1, PANEL}, PANEL, width, rows);
        for (long q = 0; q < count(); q++)
            for (long d = 0; d < width; d += PANEL)
                convert(rows + (d + q) * PANEL, std::min(PANEL, width - d), tensor + index(q) * width + d);
    }

    // Computes scores[keys, PANEL], softcapped, with -infinity where a key is masked.
    template <class T>
    void score(Keys keys, Strided<T> k, long width, const float* columns, float* room, float* scores) const {
        const Matrix words = as_words<TERMS_OF<T>>(k.from(keys.row, 0), keys.count, width, room);
        times_panel<TERMS_OF<T>>(keys.count, PANEL, width, words, columns, scores, PANEL, Output::replace);
        const Vec factor = splat(scale);
        for (long n = 0; n < keys.count * PANEL; n += LANES) at(scores + n) *= factor;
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
                                 float scale, float softcap) {
    const long group = heads / key_heads;
    std::vector<Queries> panels;
    for (long head = 0; head < key_heads; head++)
        for (long s = 0; s < count; s++)
            for (long first = (segments[s].length - segments[s].queries) * group; first < segments[s].length * group; first += PANEL)
                panels.push_back({segments, s, first, heads, group, head, window, scale, softcap});
    return panels;
}

// Sums a chunk's keys or values [count, width], times weights[count, PANEL], into sums[width, PANEL].
// Each key is added after the one before it, however the two fall into words.
template <class T>
void weighted_sum(Strided<T> vectors, long count, long width, const float* weights, float* room, float* sums, Output output) {
    constexpr long TERMS = TERMS_OF<T>;
    if (TERMS > 1) {
        pack_panels<TERMS>(Matrix{weights, PANEL, 1}, count, PANEL, room, Order::earlier_first);
        weights = room;
        room += CHUNK / TERMS * PANEL;
    }
    const Matrix words = as_words<TERMS>(vectors.transposed(), width, count, room, Order::earlier_first);
    times_panel<TERMS>(width, PANEL, count, words, weights, sums, PANEL, output);
}

// Adds weights[count, used] @ panels[used, width] to the gradient of a chunk's keys or values.
template <long TERMS>
void add_to_keys(const float* weights, long count, long used, long width, const float* panels, float* room,
                 float* gradient, long stride) {
    const Matrix words = as_words<TERMS>(Matrix{weights, PANEL, 1}, count, used, room);
    for (long d = 0; d < width; d += PANEL)
        times_panel<TERMS>(count, width - d, used, words, panels + d * ceil_div(used, TERMS), gradient + d, stride, Output::add);
}

// Computes `out`, and statistics[queries, heads, 2]: each query's largest score, and 1 over its sum of exponentials.
template <class T>
void attention(long threads, const Segment* segments, long count, long heads, long key_heads, long width, long window,
               float scale, float softcap, const T* q, const T* k, const T* v, T* out, float* statistics) {
    const std::vector<Queries> panels = all_queries(segments, count, heads, key_heads, window, scale, softcap);
    const long size = panel_size(width), stride = key_heads * width;
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (const Queries& queries : panels) {
        const std::vector<Keys> chunks = queries.keys();
        const Strided<T> keys{k + queries.key_head * width, stride, 1}, values{v + queries.key_head * width, stride, 1};
        const long earliest = chunks[0].position, seen = queries.position(PANEL) + 1 - earliest;
        float *rows = scratch(3 * size + chunk_size(width) + seen * PANEL), *columns = rows + size;
        float *sums = columns + size, *room = sums + size, *scores = room + chunk_size(width);
        pack_panels<TERMS_OF<T>>(queries.gather(q, width, rows).transposed(), width, queries.count(), columns);
        Vec most[VECTORS], total[VECTORS] = {};
        for (Vec& one : most) one = splat(-INFINITY);
        for (const Keys& chunk : chunks) {
            float* own = scores + (chunk.position - earliest) * PANEL;
            queries.score(chunk, keys, width, columns, room, own);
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
            weighted_sum(values.from(chunk.row, 0), chunk.count, width, own, room, sums,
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

// Computes dq, and dk and dv in fp32 parts: [parts, tokens, key_heads, width], which the caller zeroes and then sums.
// A part takes every parts-th panel, so that threads need no lock and the order of the sums is fixed.
template <class T>
void attention_backward(long threads, const Segment* segments, long count, long heads, long key_heads, long width,
                        long window, float scale, float softcap, const T* q, const T* k, const T* v, const T* out,
                        const float* statistics, const T* d_out, T* dq, float* dk, float* dv, long parts, long part_size) {
    constexpr long TERMS = TERMS_OF<T>;
    const std::vector<Queries> panels = all_queries(segments, count, heads, key_heads, window, scale, softcap);
    const long size = panel_size(width), per_head = panels.size() / key_heads, stride = key_heads * width;
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (long task = 0; task < key_heads * parts; task++) {
        const long head = task / parts, part = task % parts;
        const Strided<T> keys{k + head * width, stride, 1}, values{v + head * width, stride, 1};
        float *rows = scratch(6 * size + 2 * CHUNK * PANEL + chunk_size(width)), *q_columns = rows + size;
        float *q_panels = rows + 2 * size, *d_columns = rows + 3 * size, *d_panels = rows + 4 * size;
        float *dq_columns = rows + 5 * size, *p = rows + 6 * size, *d_scores = p + CHUNK * PANEL, *room = d_scores + CHUNK * PANEL;
        for (long panel = part; panel < per_head; panel += parts) {
            const Queries& queries = panels[head * per_head + panel];
            const long used = queries.count();
            const Matrix gathered = queries.gather(q, width, rows);
            pack_panels<TERMS>(gathered.transposed(), width, used, q_columns);
            pack_panels<TERMS>(gathered, used, width, q_panels);
            queries.gather(d_out, width, rows);
            pack_panels<TERMS>(gathered.transposed(), width, used, d_columns);
            pack_panels<TERMS>(gathered, used, width, d_panels);
            pack_panels<TERMS>(queries.gather(out, width, rows).transposed(), width, used, dq_columns);
            Vec most[VECTORS] = {}, inverse[VECTORS] = {}, mean[VECTORS] = {};  // mean is sum(p * dp)
            for (long n = 0; n < ceil_div(width, TERMS) * VECTORS; n++)
                mean[n % VECTORS] = accumulate<TERMS>(at(dq_columns + n * LANES), at(d_columns + n * LANES), mean[n % VECTORS]);
            for (long n = 0; n < used; n++) {
                most[n / LANES][n % LANES] = statistics[2 * queries.index(n)];
                inverse[n / LANES][n % LANES] = statistics[2 * queries.index(n) + 1];
            }
            const std::vector<Keys> chunks = queries.keys();
            const long earliest = chunks[0].position;
            for (const Keys& chunk : chunks) {
                queries.score(chunk, keys, width, q_columns, room, p);
                const Matrix value_words = as_words<TERMS>(values.from(chunk.row, 0), chunk.count, width, room);
                times_panel<TERMS>(chunk.count, PANEL, width, value_words, d_columns, d_scores, PANEL, Output::replace);
                for (long key = 0; key < chunk.count; key++)
                    for (long n = 0; n < VECTORS; n++) {
                        Vec &share = at(p + key * PANEL + n * LANES), &slope = at(d_scores + key * PANEL + n * LANES);
                        const Vec score = share;
                        share = exp_of(score - most[n]) * inverse[n];
                        slope = share * (slope - mean[n]) * scale;
                        if (softcap) slope *= larger(1.f - (score / softcap) * (score / softcap), Vec{});  // 0 if masked
                    }
                weighted_sum(keys.from(chunk.row, 0), chunk.count, width, d_scores, room, dq_columns,
                             chunk.position > earliest ? Output::resume : Output::replace);
                const long place = part * part_size + chunk.row * stride + head * width;
                add_to_keys<TERMS>(p, chunk.count, used, width, d_panels, room, dv + place, stride);
                add_to_keys<TERMS>(d_scores, chunk.count, used, width, q_panels, room, dk + place, stride);
            }
            queries.scatter(dq_columns, width, rows, dq);
        }
    }
}
}  // namespace

EXPORT_FOR_BOTH_DTYPES(attention)
EXPORT_FOR_BOTH_DTYPES(attention_backward)
