// Shared by the kernels of causal attention over segments, with a sliding window and an optional softcap.
// Tensors are contiguous [tokens, heads, head_dim]. In the code, `width` is head_dim and `key_heads` the KV heads.
//
// Scores are kept as [keys, PANEL queries], so a softmax runs down the columns and the keys need no copy.
// Every sum runs over the keys in order, so a token's result does not depend on how its context is split in segments.
// A dot product of bf16 takes the probabilities and their gradients rounded, as FlashAttention does.
#pragma once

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

    // Turns dot products into scores, in place and in whole vectors.
    void scale_and_cap(float* scores, long count) const {
        const Vec factor = splat(scale);
        for (long n = 0; n < count; n += LANES) at(scores + n) *= factor;
        for (long n = 0; softcap && n < count; n += LANES) at(scores + n) = tanh_of(at(scores + n) / softcap) * softcap;
    }

    // Computes scores[keys, PANEL], softcapped, with -infinity where a key is masked.
    template <class T>
    void score(Keys keys, Strided<T> k, long width, const float* columns, float* room, float* scores) const {
        const Matrix words = as_words<TERMS_OF<T>>(k.from(keys.row, 0), keys.count, width, room);
        times_panel<TERMS_OF<T>>(keys.count, PANEL, width, words, columns, scores, PANEL, Output::replace);
        scale_and_cap(scores, keys.count * PANEL);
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
}  // namespace
