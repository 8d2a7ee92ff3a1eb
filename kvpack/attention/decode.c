// One layer's attention for one new token of each row, on a CPU. It computes what paged.py does, from the same tables.
// native.py compiles it for the machine that it runs on.

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#define NEVER (-1e30f)
#define MIN(a, b) ((a) < (b) ? (a) : (b))

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

// Keys and values that some heads of the batch read: a page, or one head's live tokens.
typedef struct {
    const char *keys, *values;  // [num_slots, D]
    const char *ranges;         // [4, D], the lows and steps of keys and values that are 8-bit codes; or null
    const float *bias;          // [num_biases, num_slots]
    const int64_t *readers;     // [num_readers], indices into the queries
    int64_t num_slots, num_readers;
    int64_t num_biases;         // One for all readers, or one for each.
    int64_t first_result;       // Each reader has one result of G outputs.
} Page;

// All that stays the same from one step to the next.
typedef struct {
    const Page *pages;
    const int64_t *table;       // [B × H, num_entries], the results that each head merges
    const float *log_weights;   // [B, num_runs], NaN for what is not joined; null if nothing is
    int64_t num_pages, num_results, num_entries, num_runs;
    int64_t batch_size, num_heads, group, head_size, is_bfloat16;
} Layer;

static inline floats choose(ints mask, floats a, floats b) { return (floats)((mask & (ints)a) | (~mask & (ints)b)); }

// For x <= 0. It is exactly 0 far below that, where denormal numbers would be slow.
static inline floats exponential(floats x) {
    const floats zero = {0};
    floats rounded = x * 1.44269504f + 12582912.0f, n = rounded - 12582912.0f;  // The sum rounds to a whole number.
    floats r = x - n * 0.693359375f + n * 2.12194440e-4f;
    floats series = 1 + r * (1 + r * (0.5f + r * (1 / 6.0f + r * (1 / 24.0f + r * (1 / 120.0f + r * (1 / 720.0f))))));
    return choose(x < -60.0f, zero, series * (floats)((((ints)rounded + 127) & 255) << 23));
}

static const float *as_floats(const Layer *layer, const char *states, int64_t count, float *buffer) {
    if (!layer->is_bfloat16) return (const float *)states;
    for (int64_t i = 0; i < count; i++) {
        uint32_t bits = (uint32_t)((const uint16_t *)states)[i] << 16;
        memcpy(buffer + i, &bits, sizeof bits);
    }
    return buffer;
}

static const float *decoded(const uint8_t *restrict codes, int64_t S, int64_t D, const float *restrict range,
                            float *restrict buffer) {
    for (int64_t slot = 0; slot < S; slot++)
        for (int64_t d = 0; d < D; d++) buffer[slot * D + d] = range[d] + codes[slot * D + d] * range[D + d];
    return buffer;
}

// Each lane of a vector holds one query, so the softmax needs no sum across lanes.
static void attend_page(const Layer *layer, Page page, const float *q, float scale, float *outputs, float *lses,
                        float *scratch) {
    const int64_t G = layer->group, D = layer->head_size, S = page.num_slots, num_queries = page.num_readers * G;
    floats *queries = (floats *)scratch, *weights = queries + D;
    float *buffer = (float *)(weights + S);
    const float *keys, *values;
    if (page.ranges) {
        const float *ranges = as_floats(layer, page.ranges, 4 * D, scratch);  // The queries take this place later.
        keys = decoded((const uint8_t *)page.keys, S, D, ranges, buffer);
        values = decoded((const uint8_t *)page.values, S, D, ranges + 2 * D, buffer + S * D);
    } else {
        keys = as_floats(layer, page.keys, S * D, buffer);
        values = as_floats(layer, page.values, S * D, buffer + S * D);
    }
    for (int64_t first = 0; first < num_queries; first += LANES) {
        const int64_t count = MIN(LANES, num_queries - first), result = page.first_result * G + first;
        memset(queries, 0, D * sizeof(floats));
        for (int64_t lane = 0; lane < count; lane++) {
            const float *own = q + (page.readers[(first + lane) / G] * G + (first + lane) % G) * D;
            for (int64_t d = 0; d < D; d++) scratch[d * LANES + lane] = own[d];
        }
        // The logits start from the bias. The lanes past the last query get the first reader's.
        for (int64_t slot = 0; slot < S; slot++) weights[slot] = (floats){0} + page.bias[slot];
        for (int64_t lane = 0; lane < count && page.num_biases > 1; lane++) {
            const float *bias = page.bias + (first + lane) / G * S;
            for (int64_t slot = 0; slot < S; slot++) ((float *)weights)[slot * LANES + lane] = bias[slot];
        }

        floats peak = (floats){0} + NEVER, total = {0};
        for (int64_t slot = 0; slot < S; slot += 8) {
            floats sums[8] = {{0}};
            const float *rows[8];
            for (int i = 0; i < 8; i++) rows[i] = keys + MIN(slot + i, S - 1) * D;
            for (int64_t d = 0; d < D; d += 2) {
                // Reading memory takes longer than the arithmetic, so the next keys and these values are asked for now.
                __builtin_prefetch(keys + (slot + 16) * D + d * 8);
                __builtin_prefetch(values + slot * D + d * 8, 0, 2);
                for (int i = 0; i < 8; i++) sums[i] += queries[d] * rows[i][d];
                for (int i = 0; i < 8; i++) sums[i] += queries[d + 1] * rows[i][d + 1];
            }
            for (int i = 0; i < 8; i++) {
                if (slot + i >= S) continue;
                weights[slot + i] += sums[i] * scale;
                peak = choose(weights[slot + i] > peak, weights[slot + i], peak);
            }
        }
        for (int64_t slot = 0; slot < S; slot++) total += weights[slot] = exponential(weights[slot] - peak);

        for (int64_t lane = 0; lane < count; lane += 4) {
            for (int64_t d = 0; d < D; d += 2 * LANES) {
                floats sums[4][2] = {{{0}}};
                for (int64_t slot = 0; slot < S; slot++) {
                    const floats *value = (const floats *)(values + slot * D + d);
                    const float *weight = (const float *)(weights + slot) + lane;
                    for (int i = 0; i < 4; i++)
                        for (int j = 0; j < 2; j++) sums[i][j] += value[j] * weight[i];
                }
                for (int i = 0; i < 4; i++)
                    for (int j = 0; j < 2 && lane + i < count; j++)
                        ((floats *)(outputs + (result + lane + i) * D + d))[j] = sums[i][j] / total[lane + i];
            }
        }
        for (int64_t lane = 0; lane < count; lane++) lses[result + lane] = peak[lane] + logf(total[lane]);
    }
}

static float log_sum_exp(const float *x, int64_t count) {
    float peak = x[0], total = 0;
    for (int64_t i = 1; i < count; i++) peak = x[i] > peak ? x[i] : peak;
    for (int64_t i = 0; i < count; i++) total += x[i] - peak < -60 ? 0 : expf(x[i] - peak);
    return peak + logf(total);
}

// The logits of joined parts' pages are moved so that their mass is the parts' weighted power mean.
static void blend(const Layer *layer, const float *log_weights, float sharpness, float *logits) {
    const int64_t M = layer->num_runs, size = layer->num_entries / M;
    float masses[M], powers[M];
    for (int64_t run = 0; run < M; run++) {
        masses[run] = log_sum_exp(logits + run * size, size);
        powers[run] = isnan(log_weights[run]) ? sharpness * NEVER : log_weights[run] + sharpness * masses[run];
    }
    const float mean = log_sum_exp(powers, M) / sharpness;
    for (int64_t run = 0; run < M; run++)
        for (int64_t i = 0; i < size && !isnan(log_weights[run]); i++)
            logits[run * size + i] += log_weights[run] + (sharpness - 1) * (masses[run] - mean);
}

static void merge_head(const Layer *layer, int64_t head, const float *outputs, const float *lses, float sharpness,
                       float *merged, float *logits) {
    const int64_t G = layer->group, D = layer->head_size, E = layer->num_entries, *results = layer->table + head * E;
    const int64_t padding = layer->num_results + layer->batch_size * layer->num_heads;
    for (int64_t query = 0; query < G; query++) {
        for (int64_t i = 0; i < E; i++) logits[i] = results[i] == padding ? NEVER : lses[results[i] * G + query];
        if (layer->log_weights)
            blend(layer, layer->log_weights + head / layer->num_heads * layer->num_runs, sharpness, logits);
        float lse = log_sum_exp(logits, E), *output = memset(merged + (head * G + query) * D, 0, D * sizeof(float));
        for (int64_t i = 0; i < E; i++) {
            if (results[i] == padding || logits[i] - lse < -60) continue;
            const float weight = expf(logits[i] - lse), *own = outputs + (results[i] * G + query) * D;
            for (int64_t d = 0; d < D; d++) output[d] += weight * own[d];
        }
    }
}

// q and merged are [B × H, G, D], and page_q is what the pages' readers index. The live keys and values are
// [B × H, num_live, D], with head_stride bytes between heads, and mask is [B × H, num_live]. Returns 0 if memory ran out.
int attend(const Layer *layer, const float *q, const float *page_q, const char *keys, const char *values,
           int64_t head_stride, const float *mask, int64_t num_live, float scale, float sharpness, float *merged,
           int num_threads) {
    const int64_t G = layer->group, D = layer->head_size, num_heads = layer->batch_size * layer->num_heads;
    const int64_t num_outputs = (layer->num_results + num_heads) * G;
    int64_t longest = num_live;
    for (int64_t i = 0; i < layer->num_pages; i++)
        longest = layer->pages[i].num_slots > longest ? layer->pages[i].num_slots : longest;
    const int64_t own_floats = ((D + longest) * LANES + 2 * longest * D + layer->num_entries + 15) / 16 * 16;
    float *memory = aligned_alloc(64, (num_threads * own_floats + (num_outputs * (D + 1) + 15) / 16 * 16) * sizeof(float));
    if (!memory) return 0;
    float *outputs = memory + num_threads * own_floats, *lses = outputs + num_outputs * D;
    int num_started = 0;
#pragma omp parallel num_threads(num_threads)
    {
        float *scratch = memory + __atomic_fetch_add(&num_started, 1, __ATOMIC_RELAXED) * own_floats;
#pragma omp for schedule(dynamic) nowait
        for (int64_t head = 0; head < num_heads; head++) {
            const int64_t start = head * head_stride, result = layer->num_results + head;
            const float *bias = mask + head * num_live;
            const Page live = {keys + start, values + start, NULL, bias, &head, num_live, 1, 1, result};
            attend_page(layer, live, q, scale, outputs, lses, scratch);
        }
#pragma omp for schedule(dynamic, 2)
        for (int64_t i = 0; i < layer->num_pages; i++)
            attend_page(layer, layer->pages[i], page_q, scale, outputs, lses, scratch);
#pragma omp for nowait
        for (int64_t head = 0; head < num_heads; head++)
            merge_head(layer, head, outputs, lses, sharpness, merged, scratch);
    }
    free(memory);
    return 1;
}
