// The backward pass of attention over a pack. It recomputes the scores.
#include "attention.h"

namespace {
// Adds weights[count, used] @ panels[used, width] to the gradient of a chunk's keys or values.
template <long TERMS>
void add_to_keys(const float* weights, long count, long used, long width, const float* panels, float* room,
                 float* gradient, long stride) {
    const Matrix words = as_words<TERMS>(Matrix{weights, PANEL, 1}, count, used, room);
    for (long d = 0; d < width; d += PANEL)
        times_panel<TERMS>(count, width - d, used, words, panels + d * ceil_div(used, TERMS), gradient + d, stride, Output::add);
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

EXPORT_FOR_BOTH_DTYPES(attention_backward)
