// Paged attention. Each lane of a score is one query head of one token, and pages are taken in
// order, so a query's result does not depend on the drafts or chunks beside it.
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

static void rotate_and_store(const Step *step, bf16 *qkv, bf16 *cache, const bf16 *norm, long token) {
    long size = step->head, half = size / 2;
    bf16 *row = qkv + token * (step->heads + 2 * step->kv_heads) * size;
    const float *angles = step->rotary + step->position[token] * size;
    for (long head = 0; head < step->heads + step->kv_heads; head++) {
        bf16 *x = row + head * size;
        float scale = norm ? norm_scale(x, size, step->epsilon) : 1;
        for (long at = 0; norm && at < size; at += LANES)
            store(x + at, load(x + at) * scale * load(norm + head * size + at));
        for (long at = 0; at < half; at += LANES) {
            floats cos = load_floats(angles + at), sin = load_floats(angles + half + at);
            floats low = load(x + at), high = load(x + half + at);
            store(x + at, low * cos - high * sin);
            store(x + half + at, high * cos + low * sin);
        }
    }
    memcpy(stored(step, cache, token, step->slot[token]), row + step->heads * size,
           2 * step->kv_heads * size * sizeof(bf16));
}

// Which lanes see `slot`, when some may not.
static unsigned seers(const Step *step, long first, long count, long slot, long window) {
    long group = step->heads / step->kv_heads, lanes = 0;
    for (long token = first; token < first + count; token++) {
        long back = step->slot[token] - slot, stride = step->stride[token];
        long reach = (step->position[token] - step->visible[token]) * stride;
        int own = stride && back >= 0 && back <= reach && back % stride == 0;
        int sees = own || slot < step->visible[token];
        if (sees && (!window || slot > step->position[token] - window))
            lanes |= ((1L << group) - 1) << (token - first) * group;
    }
    return lanes;
}

typedef struct {
    const Step *step;
    bf16 *out, *qkv, *cache;
    long window;
} Layer;

// An item is one tile and one KV head.
static void attend(const void *job, long item) {
    const Layer *layer = job;
    const Step *step = layer->step;
    bf16 *out = layer->out, *qkv = layer->qkv, *cache = layer->cache;
    long window = layer->window, tile = item % step->tiles, kv_head = item / step->tiles;
    long size = step->head, width = size / LANES, group = step->heads / step->kv_heads;
    long first = step->tile_first[tile], count = step->tile_size[tile];
    long length = step->slot[first + count - 1] + 1, seen_by_all = window ? 0 : length;
    pairs queries[size / 2];
    floats mixed[LANES][width], peak = splat(-1e30f), total = splat(0);
    memset(queries, 0, sizeof queries), memset(mixed, 0, sizeof mixed);
    for (long lane = 0; lane < count * group; lane++) {
        long token = first + lane / group, head = kv_head * group + lane % group;
        const bf16 *query = qkv + (token * (step->heads + 2 * step->kv_heads) + head) * size;
        for (long at = 0; at < size / 2; at++)
            ((int32_t *)&queries[at])[lane] = ((const int32_t *)query)[at];
        if (step->visible[token] < seen_by_all) seen_by_all = step->visible[token];
    }

    for (long start = 0; start < length; start += PAGE) {
        // Copied, because a page's rows are so far apart that they would share a cache set.
        operand keys[PAGE][size];
        floats values[PAGE][width];
        for (long row = 0; row < PAGE; row++) {
            long slot = start + row < length ? start + row : length - 1;
            const bf16 *key = stored(step, cache, first, slot) + kv_head * size;
            const bf16 *next = stored(step, cache, first, slot + PAGE < length ? slot + PAGE : slot);
            for (long at = kv_head * size; at < (kv_head + 1) * size; at += LINE) {
                __builtin_prefetch(next + at, 0, 2);
                __builtin_prefetch(next + step->kv_heads * size + at, 0, 2);
            }
            for (long at = 0; at < size; at += LANES) {
                store_operands(keys[row] + at, load(key + at));
                values[row][at / LANES] = load(key + step->kv_heads * size + at);
            }
        }
        floats scores[PAGE], new_peak = peak;
        for (int top = 0; top < PAGE; top += LANES) {  // as many rows as the registers hold
            floats sums[LANES] = {0};
            for (long at = 0; at < size / 2; at++)
#pragma GCC unroll 32
                for (int each = 0; each < PARTS * LANES; each++) {
                    int row = each % LANES, part = each / LANES;
                    sums[row] = multiply_add(sums[row], queries[at], keys[top + row] + 2 * at, part);
                }
#pragma GCC unroll 16
            for (int row = 0; row < LANES; row++) scores[top + row] = sums[row];
        }
#pragma GCC unroll 16
        for (int row = 0; row < PAGE; row++) {
            long slot = start + row;
            unsigned lanes = slot < seen_by_all ? 0xFFFF : seers(step, first, count, slot, window);
            floats scaled = scores[row] * ((float)M_LOG2E / sqrtf(size));
            scores[row] = choose(lanes, scaled, splat(-INFINITY));
            new_peak = larger(new_peak, scores[row]);
        }
        floats fade = power_of_two(peak - new_peak);
        peak = new_peak, total *= fade;
#pragma GCC unroll 16
        for (int row = 0; row < PAGE; row++) total += scores[row] = power_of_two(scores[row] - peak);
        for (long lane = 0; lane < count * group; lane++)
            for (long at = 0; at < width; at += 2) {
                floats left = mixed[lane][at] * fade[lane], right = mixed[lane][at + 1] * fade[lane];
#pragma GCC unroll 16
                for (int row = 0; row < PAGE; row++) {
                    left += values[row][at] * scores[row][lane];
                    right += values[row][at + 1] * scores[row][lane];
                }
                mixed[lane][at] = left, mixed[lane][at + 1] = right;
            }
    }

    for (long lane = 0; lane < count * group; lane++) {
        long token = first + lane / group, head = kv_head * group + lane % group;
        bf16 *to = out + (token * step->heads + head) * size;
        for (long at = 0; at < width; at++) store(to + at * LANES, mixed[lane][at] / total[lane]);
    }
}

void attention(const Step *step, bf16 *out, bf16 *qkv, bf16 *cache, const bf16 *norm, long window,
               int threads) {
    for (long token = 0; token < step->tokens; token++)
        rotate_and_store(step, qkv, cache, norm, token);
    Layer layer = {step, out, qkv, cache, window};
    in_parallel(attend, &layer, step->tiles * step->kv_heads, threads);
}
