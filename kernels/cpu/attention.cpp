// The forward pass of attention, over a pack or over the pages of a KV cache. A token gets the same bits from both.
#include "attention.h"

namespace {
// The tensors of one forward pass. `keys` and `values` are those of the first KV head.
template <class T>
struct Forward {
    const T* q;
    Strided<T> keys, values;
    long head_stride, width;
    T* out;
    float* statistics;  // null, or [queries, heads, 2]: each query's largest score, and 1 over its sum of exponentials

    Strided<T> of_head(Strided<T> first, long head) const { return {first.data + head * head_stride, first.row, 1}; }

    void keep(long index, float most, float inverse) const {
        if (!statistics) return;
        statistics[2 * index] = most;
        statistics[2 * index + 1] = inverse;
    }

    void attend_panel(const Queries& queries) const {
        const std::vector<Keys> chunks = queries.keys();
        const Strided<T> k = of_head(keys, queries.key_head), v = of_head(values, queries.key_head);
        const long size = panel_size(width), earliest = chunks[0].position, seen = queries.position(PANEL) + 1 - earliest;
        float *rows = scratch(3 * size + chunk_size(width) + seen * PANEL), *columns = rows + size;
        float *sums = columns + size, *room = sums + size, *scores = room + chunk_size(width);
        pack_panels<TERMS_OF<T>>(queries.gather(q, width, rows).transposed(), width, queries.count(), columns);
        Vec most[VECTORS], total[VECTORS] = {};
        for (Vec& one : most) one = splat(-INFINITY);
        for (const Keys& chunk : chunks) {
            float* own = scores + (chunk.position - earliest) * PANEL;
            queries.score(chunk, k, width, columns, room, own);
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
            weighted_sum(v.from(chunk.row, 0), chunk.count, width, own, room, sums,
                         chunk.position > earliest ? Output::resume : Output::replace);
        }
        for (Vec& one : total) one = 1.f / one;
        for (long n = 0; n < width * VECTORS; n++) at(sums + n * LANES) *= total[n % VECTORS];
        queries.scatter(sums, width, rows, out);
        for (long n = 0; n < queries.count(); n++) keep(queries.index(n), most[n / LANES][n % LANES], total[n / LANES][n % LANES]);
    }

    // Asks for up to PANEL keys and values of a later chunk. A page may lie anywhere, so the processor cannot guess.
    void prefetch(Keys chunk, long first, Strided<T> k, Strided<T> v) const {
        for (long key = first; key < std::min(first + PANEL, chunk.count); key++)
            for (long d = 0; d < width; d += 64 / sizeof(T)) {
                __builtin_prefetch(&k(chunk.row + key, d), 0, 2);
                __builtin_prefetch(&v(chunk.row + key, d), 0, 2);
            }
    }

    // Like `attend_panel`, bitwise, for the heads of one token, as in decoding. They would leave most of a panel
    // empty, so here the keys and then the features fill the vectors, and scores are kept as [queries, keys].
    void attend_token(const Queries& queries) const {
        constexpr long TERMS = TERMS_OF<T>;
        const long first = std::max(0L, queries.position(0) + 1 - queries.window), seen = queries.position(0) + 1 - first;
        std::vector<Keys> chunks = queries.keys();
        const long hidden = first - chunks[0].position;
        chunks[0] = {chunks[0].row + hidden, chunks[0].count - hidden, first};

        const Strided<T> k = of_head(keys, queries.key_head), v = of_head(values, queries.key_head);
        const long count = queries.count(), padded = ceil_div(width, PANEL) * PANEL, stride = seen + PANEL;
        float *room = scratch(count * (2 * padded + CHUNK + stride) + chunk_size(width)), *sums = room + count * (padded + CHUNK);
        float *panels = sums + count * padded, *scores = panels + chunk_size(width);
        const Matrix words = as_words<TERMS>(Strided<T>{q + queries.index(0) * width, width, 1}, count, width, room);
        for (const Keys& chunk : chunks)
            for (long key = 0; key < chunk.count; key += PANEL) {  // the next keys' scores overwrite the padding
                if (&chunk != &chunks.back()) prefetch((&chunk)[1], key, k, v);
                pack_panels<TERMS>(k.from(chunk.row + key, 0).transposed(), width, std::min(PANEL, chunk.count - key), panels);
                times_panel<TERMS>(count, PANEL, width, words, panels, scores + chunk.position - first + key, stride, Output::replace);
            }
        float inverse[PANEL];
        for (long n = 0; n < count; n++) {
            float* own = scores + n * stride;
            queries.scale_and_cap(own, seen);
            const float most = largest(own, seen);
            for (long key = 0; key < seen; key += LANES) at(own + key) = exp_of(at(own + key) - most);
            inverse[n] = 1.f / std::accumulate(own, own + seen, 0.f);
            keep(queries.index(n), most, inverse[n]);
        }
        for (const Keys& chunk : chunks) {
            const Matrix own{scores + chunk.position - first, stride, 1};
            const Matrix weights = as_words<TERMS>(own, count, chunk.count, room, Order::earlier_first);
            pack_panels<TERMS>(v.from(chunk.row, 0), chunk.count, width, panels, Order::earlier_first);
            for (long d = 0; d < width; d += PANEL)
                times_panel<TERMS>(count, PANEL, chunk.count, weights, panels + d * ceil_div(chunk.count, TERMS), sums + d,
                                   padded, chunk.position > first ? Output::resume : Output::replace);
        }
        for (long n = 0; n < count; n++)
            for (long d = 0; d < width; d += LANES)
                store(out + queries.index(n) * width + d, width - d, at(sums + n * padded + d) * inverse[n]);
    }

    void attend(long threads, const std::vector<Queries>& panels) const {
#pragma omp parallel for num_threads(threads) schedule(dynamic)
        for (const Queries& queries : panels) {
            if (queries.position(0) == queries.position(PANEL)) attend_token(queries);
            else attend_panel(queries);
        }
    }
};

template <class T>
void attention(long threads, const Segment* segments, long count, long heads, long key_heads, long width, long window,
               float scale, float softcap, const T* q, const T* k, const T* v, T* out, float* statistics) {
    const long stride = key_heads * width;
    const Forward<T> forward{q, {k, stride, 1}, {v, stride, 1}, width, width, out, statistics};
    forward.attend(threads, all_queries(segments, count, heads, key_heads, window, scale, softcap));
}

// Attends from each sequence's last tokens to its pages, each of which becomes a segment.
// cache: [pages, key_heads, page_size, 2 * width], a key and then its value. page_table: [sequences, table_stride].
template <class T>
void paged_attention(long threads, long sequences, const int* query_starts, const int* lengths, const int* page_table,
                     long table_stride, long page_size, long heads, long key_heads, long width, long window, float scale,
                     float softcap, const T* q, const T* cache, T* out) {
    std::vector<Segment> segments;
    for (long s = 0; s < sequences; s++) {
        const long cached = lengths[s] - (query_starts[s + 1] - query_starts[s]);
        const long first_page = std::max(0L, cached + 1 - window) / page_size;  // earlier ones may have been freed
        for (long page = first_page; page * page_size < lengths[s]; page++) {
            const long position = page * page_size, end = std::min<long>(position + page_size, lengths[s]);
            const long row = page_table[s * table_stride + page] * key_heads * page_size;
            const long parent = page == first_page ? -1 : segments.size() - 1, first_query = std::clamp(cached, position, end);
            segments.push_back({row, end - position, parent, position, query_starts[s] + first_query - cached, end - first_query});
        }
    }
    const Forward<T> forward{q, {cache, 2 * width, 1}, {cache + width, 2 * width, 1}, page_size * 2 * width, width, out, nullptr};
    forward.attend(threads, all_queries(segments.data(), segments.size(), heads, key_heads, window, scale, softcap));
}
}  // namespace

EXPORT_FOR_BOTH_DTYPES(attention)
EXPORT_FOR_BOTH_DTYPES(paged_attention)
