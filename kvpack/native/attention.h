// Attention over slots, and over the live tokens. It computes what attention/reference.py does.
//
// Each head's slots are cut into tiles of 16. A query's sums are made in the same order whichever queries are beside
// it, so its result never depends on them.

#define TILE 16
#define SLOTS_AT_ONCE 128
#define MAX_HEAD_SIZE 256
#define NEVER (-1e30f)

typedef struct {
    char *keys;                 // [tiles, D, 16], floats or 8-bit codes
    char *values;               // [tiles, 16, D]
    const int64_t *starts;      // [L × H], each head's first tile
    const int64_t *counts;      // [L × H], each head's slots
    const float *bias;          // [tiles, 16], or null
    const int32_t *origins;     // [tiles, 16], or null if each token has its slot
    const float *key_ranges;    // [L × H, 2, D], the lows and steps of codes; null for floats
    const float *value_steps;   // [tiles, 16]
} Tiles;

// Some tiles, as one sequence reads them.
typedef struct {
    const Tiles *tiles;
    const float *gains;         // What a focus adds to the slots from each token, or null
    const float *rotations;     // [the sequence's new tokens, D], which take a query to where these slots expect it; or null
    float log_weight;           // NaN, unless the tiles belong to one of several joined parts
    int64_t ends_part;
} Read;

// Up to 16 new tokens of one sequence.
typedef struct {
    const Tiles *live;
    const Read *reads;
    int64_t num_reads;
    int64_t first, count;       // Their place among the tokens of the pass.
    int64_t num_new_before;     // The sequence's tokens that stand before them in the pass.
    int64_t num_live_before;    // Those, and the ones that earlier passes have read.
} Span;

// One query's softmax so far. Its output is sums / total, and its log-sum-exp is peak + log(total).
typedef struct {
    float peak, total, sums[MAX_HEAD_SIZE];
} Softmax;

// A rotation has its cosines and then its sines.
INLINE void rotate(const float *x, const float *rotation, int64_t D, float *rotated) {
    const eight_floats *from = (const eight_floats *)x, *by = (const eight_floats *)rotation;
    eight_floats *to = (eight_floats *)rotated;
    for (int64_t d = 0, half = D / 16; d < half; d++) {
        const eight_floats first = from[d], second = from[half + d], c = by[d], s = by[half + d];
        to[d] = first * c - second * s, to[half + d] = second * c + first * s;
    }
}

static void start(Softmax *softmax, int64_t D) {
    softmax->peak = NEVER, softmax->total = 0;
    memset(softmax->sums, 0, D * sizeof(float));
}

static void raise_peak(Softmax *softmax, float peak, int64_t D) {
    if (!(peak > softmax->peak)) return;
    const float factor = exponential((floats){softmax->peak - peak})[0];
    for (int64_t d = 0; d < D; d += LANES) AT(softmax->sums + d) *= factor;
    softmax->peak = peak, softmax->total *= factor;
}

// Add the other's output as one slot, whose logit is its log-sum-exp times a power, plus a log weight.
static void absorb(Softmax *softmax, const Softmax *other, float power, float log_weight, int64_t D) {
    if (other->total == 0) return;
    const float logit = power * (other->peak + logf(other->total)) + log_weight;
    raise_peak(softmax, logit, D);
    const float weight = exponential((floats){logit - softmax->peak})[0];
    for (int64_t d = 0; d < D; d += LANES) AT(softmax->sums + d) += AT(other->sums + d) * (weight / other->total);
    softmax->total += weight;
}

INLINE floats numbers_at(const int is_coded, const char *array, int64_t index) {
    return is_coded ? from_bytes(array + index) : AT((const float *)array + index);
}

INLINE void add_logits(const int count, const int is_coded, const Tiles *tiles, int64_t first, int64_t num_slots,
                       int64_t D, float (*queries)[MAX_HEAD_SIZE], float (*logits)[SLOTS_AT_ONCE]) {
    for (int64_t slot = 0; slot < num_slots; slot += 2 * LANES) {
        // The second vector is in the same tile, or else in the next one if there is one.
        const int64_t second = LANES < TILE ? LANES : slot + TILE < num_slots ? TILE * D : 0;
        floats sums[GROUP][2];
        UNROLLED for (int q = 0; q < count; q++) sums[q][0] = AT(logits[q] + slot), sums[q][1] = AT(logits[q] + slot + LANES);
        for (int64_t d = 0, at = (first + slot / TILE * TILE) * D + slot % TILE; d < D; d++, at += TILE) {
            __builtin_prefetch(tiles->values + at * (is_coded ? 1 : 4));
            if (LANES == TILE) __builtin_prefetch(tiles->values + (at + second) * (is_coded ? 1 : 4));
            const floats low = numbers_at(is_coded, tiles->keys, at), high = numbers_at(is_coded, tiles->keys, at + second);
            UNROLLED for (int q = 0; q < count; q++) sums[q][0] += low * queries[q][d], sums[q][1] += high * queries[q][d];
        }
        UNROLLED for (int q = 0; q < count; q++) AT(logits[q] + slot) = sums[q][0], AT(logits[q] + slot + LANES) = sums[q][1];
    }
}

INLINE void add_values(const int count, const int is_coded, const Tiles *tiles, int64_t first, int64_t num_slots,
                       int64_t D, float (*weights)[SLOTS_AT_ONCE], Softmax *softmaxes) {
    for (int64_t d = 0; d < D; d += 2 * LANES) {
        const int64_t second = d + LANES < D ? LANES : 0;
        floats sums[GROUP][2];
        UNROLLED for (int q = 0; q < count; q++)
            sums[q][0] = AT(softmaxes[q].sums + d), sums[q][1] = AT(softmaxes[q].sums + d + second);
        for (int64_t slot = 0, at = first * D + d; slot < num_slots; slot++, at += D) {
            floats low = numbers_at(is_coded, tiles->values, at), high = numbers_at(is_coded, tiles->values, at + second);
            if (is_coded) low -= 127.5f, high -= 127.5f;
            UNROLLED for (int q = 0; q < count; q++)
                sums[q][0] += low * weights[q][slot], sums[q][1] += high * weights[q][slot];
        }
        UNROLLED for (int q = 0; q < count; q++)
            AT(softmaxes[q].sums + d) = sums[q][0], AT(softmaxes[q].sums + d + second) = sums[q][1];
    }
}

// Each query sees as many of the head's slots as its limit, and the last has the highest. The queries are overwritten.
static void read_head(const Tiles *tiles, const float *gains, int64_t head, const int64_t *limits, int count, int64_t D,
                      float (*queries)[MAX_HEAD_SIZE], Softmax *softmaxes) {
    const float *ranges = tiles->key_ranges ? tiles->key_ranges + 2 * head * D : NULL;
    float offsets[GROUP] = {0}, weights[GROUP][SLOTS_AT_ONCE];
    for (int q = 0; q < count && ranges; q++) {  // A key is its low plus its code times its step.
        floats sum = {0};
        for (int64_t d = 0; d < D; d += LANES) sum += AT(queries[q] + d) * AT(ranges + d), AT(queries[q] + d) *= AT(ranges + D + d);
        offsets[q] = sum_of(sum);
    }
    for (int64_t done = 0; done < limits[count - 1]; done += SLOTS_AT_ONCE) {
        const int64_t first = tiles->starts[head] * TILE + done, size = MIN(SLOTS_AT_ONCE, limits[count - 1] - done);
        float bias[SLOTS_AT_ONCE] = {0};
        if (tiles->bias) memcpy(bias, tiles->bias + first, size * sizeof(float));
        for (int64_t i = 0; i < size && gains; i++) bias[i] += gains[tiles->origins ? tiles->origins[first + i] : done + i];
        for (int q = 0; q < count; q++)
            for (int64_t i = 0; i < SLOTS_AT_ONCE; i += LANES) AT(weights[q] + i) = AT(bias + i) + offsets[q];
        if (ranges) CALL_FOR(count, add_logits, 1, tiles, first, size, D, queries, weights)
        else CALL_FOR(count, add_logits, 0, tiles, first, size, D, queries, weights)

        for (int q = 0; q < count; q++) {
            floats peaks = (floats){0} + NEVER, totals = {0};
            for (int64_t i = 0; i < size; i += LANES) {
                const ints is_seen = *(const ints *)LANE_NUMBERS < (int32_t)(limits[q] - done - i);
                peaks = larger(peaks, AT(weights[q] + i) = choose(is_seen, AT(weights[q] + i), (floats){0} + 2 * NEVER));
            }
            raise_peak(softmaxes + q, largest_of(peaks), D);
            for (int64_t i = 0; i < size; i += LANES) {
                totals += AT(weights[q] + i) = exponential(AT(weights[q] + i) - softmaxes[q].peak);
                if (ranges) AT(weights[q] + i) *= AT(tiles->value_steps + first + i);
            }
            softmaxes[q].total += sum_of(totals);
        }
        if (ranges) CALL_FOR(count, add_values, 1, tiles, first, size, D, weights, softmaxes)
        else CALL_FOR(count, add_values, 0, tiles, first, size, D, weights, softmaxes)
    }
}

// A span's queries for one head of keys. q and outputs start at that head's first query, and have width floats a token.
static void attend(const Span *span, int64_t head, int64_t G, int64_t D, const float *q, int64_t width, float scale,
                   int is_rotated, float sharpness, float *outputs) {
    for (int64_t first = 0; first < span->count * G; first += GROUP) {
        const int count = MIN(GROUP, span->count * G - first);
        Softmax all[GROUP], joined[GROUP], part[GROUP];
        float queries[GROUP][MAX_HEAD_SIZE];
        int64_t tokens[GROUP], places[GROUP], limits[GROUP];
        for (int i = 0; i < count; i++) {
            tokens[i] = (first + i) / G, places[i] = (span->first + tokens[i]) * width + (first + i) % G * D;
            start(all + i, D), start(joined + i, D), start(part + i, D);
        }
        for (int64_t r = 0; r <= span->num_reads; r++) {
            const int is_live = r == span->num_reads;
            const Read read = is_live ? (Read){.tiles = span->live, .log_weight = NAN} : span->reads[r];
            for (int i = 0; i < count; i++) {
                for (int64_t d = 0; d < D; d += LANES) AT(queries[i] + d) = AT(q + places[i] + d) * scale;
                if (read.rotations && is_rotated)
                    rotate(queries[i], read.rotations + (span->num_new_before + tokens[i]) * D, D, queries[i]);
                limits[i] = is_live ? span->num_live_before + tokens[i] + 1 : read.tiles->counts[head];
            }
            read_head(read.tiles, read.gains, head, limits, count, D, queries, isnan(read.log_weight) ? all : part);
            // Joined parts have the weighted power mean of their masses.
            for (int i = 0; i < count && read.ends_part && !isnan(read.log_weight); i++)
                absorb(joined + i, part + i, sharpness, read.log_weight, D), start(part + i, D);
        }
        for (int i = 0; i < count; i++) {
            absorb(all + i, joined + i, 1 / sharpness, 0, D);
            for (int64_t d = 0; d < D; d += LANES) AT(outputs + places[i] + d) = AT(all[i].sums + d) / all[i].total;
        }
    }
}

// Put a span's new keys and values for one head behind its live ones.
static void store(const Span *span, int64_t head, int64_t D, const float *k, const float *v, int64_t width) {
    for (int64_t token = 0; token < span->count; token++) {
        const int64_t slot = span->live->starts[head] * TILE + span->num_live_before + token;
        const int64_t place = (span->first + token) * width;
        float *keys = (float *)span->live->keys + slot / TILE * TILE * D + slot % TILE;
        for (int64_t d = 0; d < D; d++) keys[d * TILE] = k[place + d];
        memcpy((float *)span->live->values + slot * D, v + place, D * sizeof(float));
    }
}
