// Paged attention. A query is one head of one token, and a vector of scores has a place for each
// query of a tile. Pages are taken in order, so a query's result does not depend on the drafts or
// the chunk of a prompt that is beside it.
#include <string.h>

#include "threads.h"
#include "vectors.h"

enum { PAGE = 16 };

// The arrays are those of `Batch`.
typedef struct {
    const int64_t *lane, *slot, *position, *visible, *stride, *tile_first, *tile_size;
    const int32_t *pages;
    const float *rotary;
    long lane_stride, tokens, tiles, heads, kv_heads, head;
    float epsilon;
} Step;

// Where a token's keys, then its values, are stored.
static inline bf16 *stored(const Step *step, bf16 *cache, long token, long slot) {
    long page = step->pages[step->lane[token] * step->lane_stride + slot / PAGE];
    return cache + (page * PAGE + slot % PAGE) * 2 * step->kv_heads * step->head;
}

static void rotate_and_store(const Step *step, bf16 *qkv, bf16 *cache, const bf16 *norm,
                             long token) {
    long size = step->head, half = size / 2;
    bf16 *row = qkv + token * (step->heads + 2 * step->kv_heads) * size;
    const float *angles = step->rotary + step->position[token] * size;
    for (long head = 0; head < step->heads + step->kv_heads; head++) {
        bf16 *x = row + head * size;
        float scale = norm ? norm_scale(x, size, step->epsilon) : 1;
        for (long at = 0; norm && at < size; at += VECTOR)
            store(x + at, load(x + at) * scale * load(norm + head * size + at));
        for (long at = 0; at < half; at += VECTOR) {
            floats cos = load_floats(angles + at), sin = load_floats(angles + half + at);
            floats low = load(x + at), high = load(x + half + at);
            store(x + at, low * cos - high * sin);
            store(x + half + at, high * cos + low * sin);
        }
    }
    memcpy(stored(step, cache, token, step->slot[token]), row + step->heads * size,
           2 * step->kv_heads * size * sizeof(bf16));
}

// A bit for each query of the tile that starts at token `first`: whether it sees the key at `slot`.
static unsigned queries_that_see(const Step *step, long first, long count, long slot, long window) {
    long group = step->heads / step->kv_heads, mask = 0;
    for (long token = first; token < first + count; token++) {
        long back = step->slot[token] - slot, stride = step->stride[token];
        long reach = (step->position[token] - step->visible[token]) * stride;
        int in_own_branch = stride && back >= 0 && back <= reach && back % stride == 0;
        int sees = in_own_branch || slot < step->visible[token];
        if (sees && (!window || slot > step->position[token] - window))
            mask |= ((1L << group) - 1) << (token - first) * group;
    }
    return mask;
}

typedef struct {
    const Step *step;
    bf16 *out, *qkv, *cache;
    long window;
} Call;

// Computes one item of the output: one tile, for one KV head. The softmax is taken a page at a
// time: `peak` is the highest score so far, and the sums are scaled down whenever it rises.
static void attend(const void *context, long item) {
    const Call *call = context;
    const Step *step = call->step;
    bf16 *out = call->out, *qkv = call->qkv, *cache = call->cache;
    long window = call->window, tile = item % step->tiles, kv_head = item / step->tiles;
    long size = step->head, width = size / VECTOR, group = step->heads / step->kv_heads;
    long first = step->tile_first[tile], count = step->tile_size[tile];
    long length = step->slot[first + count - 1] + 1, seen_by_all = window ? 0 : length;
    pairs queries[size / 2];
    floats mixed[VECTOR][width], peak = splat(-1e30f), total = splat(0);
    memset(queries, 0, sizeof queries), memset(mixed, 0, sizeof mixed);
    for (long query = 0; query < count * group; query++) {
        long token = first + query / group, head = kv_head * group + query % group;
        const bf16 *source = qkv + (token * (step->heads + 2 * step->kv_heads) + head) * size;
        for (long at = 0; at < size / 2; at++)
            ((int32_t *)&queries[at])[query] = ((const int32_t *)source)[at];
        if (step->visible[token] < seen_by_all) seen_by_all = step->visible[token];
    }

    for (long start = 0; start < length; start += PAGE) {
        // The page is copied, because its rows are so far apart that they compete for a cache set.
        operand keys[PAGE][size];
        floats values[PAGE][width];
        for (long row = 0; row < PAGE; row++) {
            long slot = start + row < length ? start + row : length - 1;
            const bf16 *key = stored(step, cache, first, slot) + kv_head * size;
            long ahead = slot + PAGE < length ? slot + PAGE : slot;
            const bf16 *next = stored(step, cache, first, ahead);
            for (long at = kv_head * size; at < (kv_head + 1) * size; at += LINE) {
                __builtin_prefetch(next + at, 0, 2);
                __builtin_prefetch(next + step->kv_heads * size + at, 0, 2);
            }
            for (long at = 0; at < size; at += VECTOR) {
                store_operands(keys[row] + at, load(key + at));
                values[row][at / VECTOR] = load(key + step->kv_heads * size + at);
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
            if (slot >= seen_by_all) mask = queries_that_see(step, first, count, slot, window);
            floats scaled = scores[row] * ((float)M_LOG2E / sqrtf(size));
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
        for (long query = 0; query < count * group; query++)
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
        bf16 *to = out + (token * step->heads + head) * size;
        for (long at = 0; at < width; at++)
            store(to + at * VECTOR, mixed[query][at] / total[query]);
    }
}

void attention(const Step *step, bf16 *out, bf16 *qkv, bf16 *cache, const bf16 *norm, long window,
               int threads) {
    for (long token = 0; token < step->tokens; token++)
        rotate_and_store(step, qkv, cache, norm, token);
    Call call = {step, out, qkv, cache, window};
    in_parallel(attend, &call, step->tiles * step->kv_heads, threads);
}
