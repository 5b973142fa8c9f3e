// Paged attention. A query is one head of one token, and a vector of scores has a place for each
// query of a tile. Pages are taken in order, so a query's result does not depend on the drafts or
// the chunk of a prompt that is beside it.
#include <string.h>

#include "threads.h"
#include "trees.h"
#include "vectors.h"

enum { PAGE = 16 };

// The arrays are those of `Batch`.
typedef struct {
    const int64_t *lane, *slot, *position, *visible, *stride, *tile_first, *tile_size;
    const int64_t *ancestors;  // NULL unless the rows are trees
    long lane_stride, tokens, tiles;
    float epsilon;
} Step;

// As `Heads` in weights.py.
typedef struct {
    long queries, kv, width, rotated, query_stride, inputs;
    long sliding_window, gated, normed_values, stores;
    float scale, softcap;
} Heads;

typedef struct {
    const Step *step;
    const Heads *heads;
    bf16 *out, *qkv, *cache;
    const int32_t *pages;
    long slot_stride;  // in the cache
} Call;

// Where a token's keys, then its values, are stored.
static inline bf16 *stored(const Call *call, long token, long slot) {
    const Step *step = call->step;
    long page = call->pages[step->lane[token] * step->lane_stride + slot / PAGE];
    return call->cache + (page * PAGE + slot % PAGE) * call->slot_stride;
}

static void norm_head(bf16 *x, const float *gain, long size, float epsilon) {
    float scale = norm_scale(x, size, epsilon);
    for (long at = 0; at < size; at += VECTOR)
        store(x + at, load(x + at) * scale * (gain ? load_floats(gain + at) : splat(1)));
}

static void rotate_and_store(const Call *call, const float *norm, const float *rotary, long token) {
    const Step *step = call->step;
    const Heads *heads = call->heads;
    long size = heads->width, half = heads->rotated / 2, kv = heads->stores ? heads->kv : 0;
    bf16 *row = call->qkv + token * heads->inputs;
    bf16 *keys = row + heads->queries * heads->query_stride;
    const float *angles = rotary + step->position[token] * heads->rotated;
    for (long head = 0; head < heads->queries + kv; head++) {
        long key = head - heads->queries;
        bf16 *x = key < 0 ? row + head * heads->query_stride : keys + key * size;
        if (norm) norm_head(x, norm + head * size, size, step->epsilon);
        for (long at = 0; at < half; at += VECTOR) {
            floats cos = load_floats(angles + at), sin = load_floats(angles + half + at);
            floats low = load(x + at), high = load(x + half + at);
            store(x + at, low * cos - high * sin);
            store(x + half + at, high * cos + low * sin);
        }
    }
    for (long head = 0; heads->normed_values && head < kv; head++)
        norm_head(keys + (kv + head) * size, NULL, size, step->epsilon);
    memcpy(stored(call, token, step->slot[token]), keys, 2 * kv * size * sizeof(bf16));
}

// A bit for each query of the tile that starts at token `first`: whether it sees the key at `slot`.
static unsigned queries_that_see(const Call *call, long first, long count, long slot) {
    const Step *step = call->step;
    long group = call->heads->queries / call->heads->kv, window = call->heads->sliding_window;
    long mask = 0;
    for (long token = first; token < first + count; token++) {
        long back = step->slot[token] - slot, stride = step->stride[token];
        long reach = (step->position[token] - step->visible[token]) * stride;
        int in_own_branch = stride && back >= 0 && back <= reach && back % stride == 0;
        int sees = in_own_branch || slot < step->visible[token];
        if (step->ancestors) sees = slot <= step->position[token];  // a node's keys go by position
        if (sees && (!window || slot > step->position[token] - window))
            mask |= ((1L << group) - 1) << (token - first) * group;
    }
    return mask;
}

// Computes one item of the output: one tile, for one KV head. The softmax is taken a page at a
// time: `peak` is the highest score so far, and the sums are scaled down whenever it rises.
static void attend(const void *context, long item) {
    const Call *call = context;
    const Step *step = call->step;
    const Heads *heads = call->heads;
    long window = heads->sliding_window, tile = item % step->tiles, kv_head = item / step->tiles;
    long size = heads->width, width = size / VECTOR, group = heads->queries / heads->kv;
    long first = step->tile_first[tile], count = step->tile_size[tile];
    long length = step->slot[first + count - 1] + 1;
    if (step->visible[first] > length) length = step->visible[first];  // a block sees all of itself
    // Some query sees each key from `begin`, and all see those from `shared_begin` to `shared_end`.
    long begin = length, shared_begin = 0, shared_end = length;
    pairs queries[size / 2];
    floats mixed[VECTOR][width], peak = splat(-1e30f), total = splat(0);
    memset(queries, 0, sizeof queries), memset(mixed, 0, sizeof mixed);
    for (long query = 0; query < count * group; query++) {
        long token = first + query / group, head = kv_head * group + query % group;
        const bf16 *source = call->qkv + token * heads->inputs + head * heads->query_stride;
        for (long at = 0; at < size / 2; at++)
            ((int32_t *)&queries[at])[query] = ((const int32_t *)source)[at];
        long seen = step->position[token] + 1, oldest = window && seen > window ? seen - window : 0;
        if (oldest < begin) begin = oldest;
        if (oldest > shared_begin) shared_begin = oldest;
        if (step->visible[token] < shared_end) shared_end = step->visible[token];
    }

    for (long start = begin / PAGE * PAGE, node = 0; start < length; start += node ? 0 : PAGE) {
        // The nodes of a tree take its pages in turn. Each has its ancestors where they would be in
        // a chain, so its sums are added in the same order as without drafts.
        int in_turns = step->ancestors && start + PAGE > shared_end;
        long skipped = in_turns ? node : 0, readers = in_turns ? 1 : count, own = first + skipped;
        long last = in_turns ? step->position[own] : length - 1;
        if (in_turns) node = (node + 1) % count;
        if (start > last) continue;
        // The page is copied, because its rows are so far apart that they compete for a cache set.
        operand keys[PAGE][size];
        floats values[PAGE][width];
        for (long row = 0; row < PAGE; row++) {
            long slot = start + row < last ? start + row : last;
            if (in_turns) slot = slot_in_tree(step->ancestors[own], step->visible[own], slot);
            const bf16 *key = stored(call, first, slot) + kv_head * size;
            long ahead = slot + PAGE < length ? slot + PAGE : slot;
            const bf16 *next = stored(call, first, ahead);
            for (long at = kv_head * size; at < (kv_head + 1) * size; at += LINE) {
                __builtin_prefetch(next + at, 0, 2);
                __builtin_prefetch(next + heads->kv * size + at, 0, 2);
            }
            for (long at = 0; at < size; at += VECTOR) {
                store_operands(keys[row] + at, load(key + at));
                values[row][at / VECTOR] = load(key + heads->kv * size + at);
            }
        }
        floats scores[PAGE], new_peak = peak;
        for (int top = 0; top < PAGE; top += VECTOR) {  // as many rows as the registers hold
            floats sums[VECTOR] = {0};
            for (long at = 0; at < size / 2; at++)
#pragma GCC unroll 32
                for (int each = 0; each < PARTS * VECTOR; each++) {
                    int row = each % VECTOR, part = each / VECTOR;
                    const operand *key = keys[top + row] + 2 * at;
                    sums[row] = multiply_add(sums[row], queries[at], key, part);
                }
#pragma GCC unroll 16
            for (int row = 0; row < VECTOR; row++) scores[top + row] = sums[row];
        }
#pragma GCC unroll 16
        for (int row = 0; row < PAGE; row++) {
            long slot = start + row;
            unsigned mask = 0xFFFF;
            if (in_turns || slot < shared_begin || slot >= shared_end)
                mask = queries_that_see(call, own, readers, slot) << skipped * group;
            floats scaled = scores[row] * ((float)M_LOG2E * heads->scale);
            if (heads->softcap) {  // a tanh, written with a sigmoid
                floats squashed = sigmoid(scores[row] * (2 * heads->scale / heads->softcap));
                scaled = (2 * squashed - 1) * ((float)M_LOG2E * heads->softcap);
            }
            scores[row] = choose(mask, scaled, splat(-INFINITY));
            new_peak = larger(new_peak, scores[row]);
        }
        floats rescale = power_of_two(peak - new_peak);
        peak = new_peak, total *= rescale;
#pragma GCC unroll 16
        for (int row = 0; row < PAGE; row++) {
            scores[row] = power_of_two(scores[row] - peak);
            total += scores[row];
        }
        for (long query = skipped * group; query < (skipped + readers) * group; query++)
            for (long at = 0; at < width; at += 2) {
                floats left = mixed[query][at] * rescale[query];
                floats right = mixed[query][at + 1] * rescale[query];
#pragma GCC unroll 16
                for (int row = 0; row < PAGE; row++) {
                    left += values[row][at] * scores[row][query];
                    right += values[row][at + 1] * scores[row][query];
                }
                mixed[query][at] = left, mixed[query][at + 1] = right;
            }
    }

    for (long query = 0; query < count * group; query++) {
        long token = first + query / group, head = kv_head * group + query % group;
        bf16 *to = call->out + (token * heads->queries + head) * size;
        const bf16 *gate = call->qkv + token * heads->inputs + head * heads->query_stride + size;
        for (long at = 0; at < width; at++) {
            floats value = mixed[query][at] / total[query];
            if (heads->gated) value *= sigmoid(load(gate + at * VECTOR));
            store(to + at * VECTOR, value);
        }
    }
}

void attention(const Step *step, const Heads *heads, bf16 *out, bf16 *qkv, bf16 *cache,
               const int32_t *pages, const float *norm, const float *rotary, long slot_stride,
               int threads) {
    Call call = {step, heads, out, qkv, cache, pages, slot_stride};
    for (long token = 0; token < step->tokens; token++)
        rotate_and_store(&call, norm, rotary, token);
    if (heads->queries) in_parallel(attend, &call, step->tiles * heads->kv, threads);
}
