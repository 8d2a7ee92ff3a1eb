// Runs a list of operations, such as a model's whole forward pass, on any number of threads. program.py writes the list.

#include <sched.h>

#include "vectors.h"
#include "attention.h"
#include "products.h"

#define TASKS_PER_THREAD 4
#define SPINS_BEFORE_YIELDING 4096

// program.py says what each kind does with the fields.
enum { NORM, ADD, BIAS, GATE, ROTATE, PICK, ROUND, MULTIPLY_8, MULTIPLY_4, STORE, ATTEND, ATTEND_UNROTATED };

typedef struct {
    int64_t kind;
    const float *input;
    float *output;
    const void *data;
    int64_t width, size;
    float number;
    int64_t is_picked;       // Whether it is only for the tokens whose logits are wanted.
    int64_t is_independent;  // Whether it may start together with the operation before it.
} Operation;

typedef struct {
    const Span *spans;
    const float *rotations;  // [tokens, D]
    const int64_t *picked;
    int64_t num_spans, num_tokens, num_picked, num_heads, head_size, num_threads;
    float sharpness;
} Pass;

static void for_token(const Operation *op, const Pass *pass, int64_t token) {
    const int64_t width = op->width, D = pass->head_size;
    const float *x = op->input + token * width, *weights = op->data;
    float *y = op->output + token * width;
    switch (op->kind) {
        case NORM:
            for (int64_t at = 0; at < width; at += op->size) {
                floats squares = {0};
                for (int64_t i = 0; i < op->size; i += LANES) squares += AT(x + at + i) * AT(x + at + i);
                const float factor = 1 / sqrtf(sum_of(squares) / op->size + op->number);
                for (int64_t i = 0; i < op->size; i += LANES) AT(y + at + i) = AT(x + at + i) * factor * AT(weights + i);
            }
            break;
        case ADD:
            for (int64_t i = 0; i < width; i += LANES) AT(y + i) += AT(x + i) * op->number;
            break;
        case BIAS:
            for (int64_t i = 0; i < width; i += LANES) AT(y + i) += AT(weights + i);
            break;
        case GATE:
            for (int64_t i = 0; i < width; i += LANES) {
                const floats small = exponential(-magnitude(AT(x + i)));
                AT(y + i) *= AT(x + i) * choose(AT(x + i) < 0, small, (floats){0} + 1) / (1 + small);
            }
            break;
        case ROTATE:
            for (int64_t at = 0; at < width; at += D) rotate(y + at, pass->rotations + token * D, D, y + at);
            break;
        case PICK: memcpy(y, op->input + pass->picked[token] * width, width * sizeof(float)); break;
        case ROUND: round_state(x, width, op->output + token * ROUNDED_FLOATS(width));
    }
}

static int64_t num_tokens_of(const Operation *op, const Pass *pass) {
    return op->is_picked ? pass->num_picked : pass->num_tokens;
}

// The operation's tokens, panels or heads. Each can be computed without the others.
static int64_t num_items_of(const Operation *op, const Pass *pass) {
    if (!num_tokens_of(op, pass)) return 0;
    if (op->kind >= STORE) return pass->num_spans * pass->num_heads;
    return op->kind >= MULTIPLY_8 ? op->size / PANEL : num_tokens_of(op, pass);
}

static void compute(const Operation *op, const Pass *pass, int64_t first, int64_t end) {
    const int64_t H = pass->num_heads, D = pass->head_size;
    if (op->kind == MULTIPLY_8 || op->kind == MULTIPLY_4) {
        const int bits = op->kind == MULTIPLY_8 ? 8 : 4;
        multiply(bits, op->data, first, end, op->input, num_tokens_of(op, pass), op->width, op->output, op->size);
        return;
    }
    for (int64_t item = first; item < end; item++) {
        if (op->kind < STORE) {
            for_token(op, pass, item);
            continue;
        }
        const Span *span = pass->spans + item % pass->num_spans;
        const int64_t own = item / pass->num_spans, head = op->size * H + own, at = own * (op->width / H);
        if (op->kind == STORE) store(span, head, D, op->input + at, (const float *)op->data + at, op->width);
        else attend(span, head, op->width / H / D, D, op->input + at, op->width, op->number, op->kind == ATTEND,
                    pass->sharpness, op->output + at);
    }
}

static void wait_for(const int64_t *counter, int64_t count) {
    for (int64_t spins = 0; __atomic_load_n(counter, __ATOMIC_ACQUIRE) < count; spins++) {
#ifdef __AVX2__
        _mm_pause();
#endif
        if (spins > SPINS_BEFORE_YIELDING) sched_yield();
    }
}

// Each thread calls this with the same counters, of the tasks that have been taken and finished. A thread takes only a
// task that can start, so one that is late, or has lost its core, holds up no other. Any call returns when all is done.
void run(const Operation *operations, int64_t num_operations, const Pass *pass, int64_t *taken, int64_t *finished) {
    int64_t first = 0;
    for (const Operation *op = operations; op < operations + num_operations; op++) {
        const int64_t items = num_items_of(op, pass), tasks = MIN(items, TASKS_PER_THREAD * pass->num_threads);
        if (!op->is_independent) wait_for(finished, first);
        for (int64_t task = __atomic_load_n(taken, __ATOMIC_RELAXED); task < first + tasks;) {
            if (!__atomic_compare_exchange_n(taken, &task, task + 1, 0, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) continue;
            compute(op, pass, (task - first) * items / tasks, (task - first + 1) * items / tasks);
            __atomic_fetch_add(finished, 1, __ATOMIC_RELEASE);
            task = __atomic_load_n(taken, __ATOMIC_RELAXED);
        }
        first += tasks;
    }
    wait_for(finished, first);
}
