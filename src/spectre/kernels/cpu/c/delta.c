// The gated delta net, which reference/delta.py explains. Here a matrix takes its tokens one at a
// time, and always by the same call. So it has the same bits after each token, whether that token
// was just computed or has waited in the ring, and however the text was cut into steps.
#include <string.h>

#include "threads.h"
#include "trees.h"
#include "vectors.h"

// The arrays are those of `Batch` and its `StateRows`.
typedef struct {
    const int64_t *lane, *slot, *position, *visible, *stride;
    const int64_t *row, *first, *size, *folded, *fold_to;
    const int64_t *ancestors;  // NULL unless the rows are trees
    // One layer's part of `States`, for the first lane.
    char *matrix, *ring_decays, *ring_inputs, *ring_keys, *ring_changes;
    const float *convolution, *decay_rate, *decay_bias, *norm;
    const bf16 *inputs, *rates;
    // For each token: its output, its queries and keys, its changes, its values and its decays.
    bf16 *out, *queries_and_keys, *changes;
    float *values, *decays;
    long tokens, rows, input_stride, rate_stride, lane_bytes, recent;
    long key_heads, value_heads, key_width, value_width, taps;
    float epsilon;
} Call;

static inline long all_keys(const Call *call) { return call->key_heads * call->key_width; }
static inline long all_values(const Call *call) { return call->value_heads * call->value_width; }
static inline long convolved(const Call *call) { return 2 * all_keys(call) + all_values(call); }
static inline floats silu(floats x) { return x * sigmoid(x); }

// Where the token at this position of `token`'s own text is stored.
static long slot_of(const Call *call, long token, long position) {
    long visible = call->visible[token];
    if (call->ancestors) return slot_in_tree(call->ancestors[token], visible, position);
    if (position < visible) return position;
    return call->slot[token] - (call->position[token] - position) * call->stride[token];
}

// Which of the step's tokens has this slot of `token`'s lane, or -1 if an earlier step had it.
static inline long in_step(const Call *call, long token, long slot) {
    long first = call->first[call->row[token]];
    return slot < call->slot[first] ? -1 : first + slot - call->slot[first];
}

static inline void *in_ring(const Call *call, char *ring, long token, long slot, long bytes) {
    return ring + call->lane[token] * call->lane_bytes + slot % call->recent * bytes;
}

// Works out a token's queries, keys, values and decays.
static void convolve(const void *context, long token) {
    const Call *call = context;
    long width = convolved(call), keys = all_keys(call), key_vectors = call->key_width / VECTOR;
    floats mixed[width / VECTOR];
    memset(mixed, 0, sizeof mixed);
    for (long tap = 0; tap < call->taps; tap++) {
        long position = call->position[token] - (call->taps - 1 - tap);
        if (position < 0) continue;
        long slot = slot_of(call, token, position), other = in_step(call, token, slot);
        const bf16 *inputs = other < 0 ? in_ring(call, call->ring_inputs, token, slot, 2 * width)
                                       : call->inputs + other * call->input_stride;
        const float *weights = call->convolution + tap * width;
        for (long at = 0; at < width; at += VECTOR)
            mixed[at / VECTOR] += load(inputs + at) * load_floats(weights + at);
    }
    for (long at = 0; at < width / VECTOR; at++) mixed[at] = silu(mixed[at]);
    for (long head = 0; head < 2 * call->key_heads; head++) {
        floats *own = mixed + head * key_vectors, squares = splat(0);
        for (long at = 0; at < key_vectors; at++) squares += own[at] * own[at];
        float scale = 1 / sqrtf(sum_of(squares) + 1e-6f);
        bf16 *to = call->queries_and_keys + token * 2 * keys + head * call->key_width;
        for (long at = 0; at < key_vectors; at++) store(to + at * VECTOR, own[at] * scale);
    }
    long values = all_values(call);
    memcpy(call->values + token * values, mixed + 2 * keys / VECTOR, values * sizeof(float));
    for (long head = 0; head < call->value_heads; head++) {
        const bf16 *rate = call->rates + token * call->rate_stride + call->value_heads + head;
        float x = as_float(*rate) + call->decay_bias[head];
        float softplus = x > 20 ? x : log1pf(expf(x));
        call->decays[token * call->value_heads + head] = -call->decay_rate[head] * softplus;
    }
}

// The share that a decay leaves. A smaller one counts for nothing, and is slow to multiply.
static inline float kept_by(float decay) { return expf(decay < -30 ? -30 : decay); }

// If it were inlined, the compiler could fuse its multiplications in another way at each place.
static __attribute__((noinline)) void update(const Call *call, floats *matrix, const bf16 *key,
                                             const bf16 *change, float decay) {
    long vectors = call->value_width / VECTOR;
    floats changes[vectors], kept = splat(kept_by(decay));
    for (long at = 0; at < vectors; at++) changes[at] = load(change + at * VECTOR);
    for (long row = 0; row < call->key_width; row++, matrix += vectors) {
        floats own = splat(as_float(key[row]));
        for (long at = 0; at < vectors; at++) matrix[at] = matrix[at] * kept + own * changes[at];
    }
}

// A key or a query, times the matrix.
static void recall(const Call *call, floats *result, const floats *matrix, const bf16 *probe) {
    long vectors = call->value_width / VECTOR;
    memset(result, 0, vectors * sizeof(floats));
    for (long row = 0; row < call->key_width; row++, matrix += vectors) {
        floats own = splat(as_float(probe[row]));
        for (long at = 0; at < vectors; at++) result[at] += own * matrix[at];
    }
}

static void find_change(const Call *call, const floats *matrix, const bf16 *key, long token,
                        long head) {
    long width = call->value_width, own = token * call->value_heads + head;
    floats recalled[width / VECTOR], kept = splat(kept_by(call->decays[own]));
    floats strength = sigmoid(splat(as_float(call->rates[token * call->rate_stride + head])));
    recall(call, recalled, matrix, key);
    for (long at = 0; at < width; at += VECTOR) {
        floats value = load_floats(call->values + own * width + at);
        store(call->changes + own * width + at, strength * (value - kept * recalled[at / VECTOR]));
    }
}

static void answer(const Call *call, const floats *matrix, const bf16 *query, long token,
                   long head) {
    long width = call->value_width;
    floats result[width / VECTOR], squares = splat(0);
    recall(call, result, matrix, query);
    for (long at = 0; at < width / VECTOR; at++) {
        result[at] *= 1 / sqrtf(call->key_width);
        squares += result[at] * result[at];
    }
    float scale = 1 / sqrtf(sum_of(squares) / width + call->epsilon);
    const bf16 *gate = call->inputs + token * call->input_stride + convolved(call) + head * width;
    bf16 *out = call->out + token * all_values(call) + head * width;
    for (long at = 0; at < width; at += VECTOR) {
        floats normed = result[at / VECTOR] * scale * load_floats(call->norm + at);
        store(out + at, normed * silu(load(gate + at)));
    }
}

// Takes one row through one value head. A token whose parent is not the one before it starts again
// from the stored matrix.
static void scan(const void *context, long item) {
    const Call *call = context;
    long row = item / call->value_heads, head = item % call->value_heads, first = call->first[row];
    long keys = all_keys(call), values = all_values(call), value_at = head * call->value_width;
    long key_at = head / (call->value_heads / call->key_heads) * call->key_width;
    floats matrix[call->key_width * call->value_width / VECTOR];
    char *stored = call->matrix + call->lane[first] * call->lane_bytes + head * sizeof matrix;
    long folded = call->folded[row], applied = 0;  // tokens in `stored`, and in `matrix`
    for (long token = first; token < first + call->size[row]; token++) {
        long position = call->position[token];
        int follows = token > first && applied == position;
        if (!(follows && slot_of(call, token, position - 1) == call->slot[token - 1])) {
            if ((applied = folded)) memcpy(matrix, stored, sizeof matrix);
            else memset(matrix, 0, sizeof matrix);
        }
        while (applied <= position) {
            long slot = slot_of(call, token, applied), other = in_step(call, token, slot);
            const bf16 *key, *change;
            const float *decays;
            if (other < 0) {
                key = in_ring(call, call->ring_keys, token, slot, 2 * keys);
                change = in_ring(call, call->ring_changes, token, slot, 2 * values);
                decays = in_ring(call, call->ring_decays, token, slot, 4 * call->value_heads);
            } else {
                key = call->queries_and_keys + (2 * other + 1) * keys;
                change = call->changes + other * values;
                decays = call->decays + other * call->value_heads;
            }
            if (other == token) find_change(call, matrix, key + key_at, token, head);
            update(call, matrix, key + key_at, change + value_at, decays[head]);
            if (++applied == call->fold_to[row]) {
                memcpy(stored, matrix, sizeof matrix);
                folded = applied;
            }
        }
        answer(call, matrix, call->queries_and_keys + 2 * token * keys + key_at, token, head);
    }
}

static void remember(const Call *call, char *ring, long token, const void *entry, long bytes) {
    memcpy(in_ring(call, ring, token, call->slot[token], bytes), entry, bytes);
}

void delta_net(const Call *call, int threads) {
    in_parallel(convolve, call, call->tokens, threads);
    in_parallel(scan, call, call->rows * call->value_heads, threads);
    long keys = all_keys(call), values = all_values(call), heads = call->value_heads;
    for (long token = 0; token < call->tokens; token++) {
        const bf16 *inputs = call->inputs + token * call->input_stride;
        const bf16 *own_keys = call->queries_and_keys + (2 * token + 1) * keys;
        remember(call, call->ring_inputs, token, inputs, 2 * convolved(call));
        remember(call, call->ring_keys, token, own_keys, 2 * keys);
        remember(call, call->ring_changes, token, call->changes + token * values, 2 * values);
        remember(call, call->ring_decays, token, call->decays + token * heads, 4 * heads);
    }
}
