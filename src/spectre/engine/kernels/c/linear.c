// Matrix products, with the norm, gate and residual fused in. A row's sums have the same order
// whatever rows are beside it, so batching cannot change them.
#include <stdlib.h>

#include "threads.h"
#include "vectors.h"

enum { COLUMNS = 32, ROWS = 12, PREFETCH = 2048 };

// `rows` is a constant at each call, which keeps all the sums in registers.
static inline __attribute__((always_inline)) void
multiply(__m512 (*out)[2], const bf16 *x, const bf16 *panel, long k, const int rows) {
    __m512 sums[ROWS][2] = {0};
    for (long at = 0; at < k; at += 2, panel += 2 * COLUMNS) {
        _mm_prefetch((const char *)(panel + PREFETCH), _MM_HINT_T0);
        _mm_prefetch((const char *)(panel + PREFETCH + COLUMNS), _MM_HINT_T0);
        __m512bh left = (__m512bh)_mm512_loadu_si512(panel);
        __m512bh right = (__m512bh)_mm512_loadu_si512(panel + COLUMNS);
#pragma GCC unroll 12
        for (int row = 0; row < rows; row++) {
            sums[row][0] = _mm512_dpbf16_ps(sums[row][0], left, pair(x + row * k + at));
            sums[row][1] = _mm512_dpbf16_ps(sums[row][1], right, pair(x + row * k + at));
        }
    }
#pragma GCC unroll 12
    for (int row = 0; row < rows; row++) out[row][0] = sums[row][0], out[row][1] = sums[row][1];
}

typedef struct {
    bf16 *out;
    const bf16 *x, *weight, *bias;
    long m, n, k;
    int gated, added;
} Product;

static void tile(__m512 (*out)[2], const Product *p, long first, int rows, long column) {
#define CASE(n) case n: multiply(out, p->x + first * p->k, p->weight + column * p->k, p->k, n); break;
    switch (rows) {
        CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6)
        CASE(7) CASE(8) CASE(9) CASE(10) CASE(11) CASE(12)
    }
    for (int at = 0; p->bias && at < 2 * rows; at++)
        out[at / 2][at % 2] += load(p->bias + column + at % 2 * 16);
}

static void fill_columns(const void *job, long panel) {
    const Product *p = job;
    long column = panel * COLUMNS;
    for (long first = 0; first < p->m; first += ROWS) {
        int rows = p->m - first < ROWS ? p->m - first : ROWS;
        __m512 sums[ROWS][2], values[ROWS][2];
        tile(sums, p, first, rows, column);
        if (p->gated) tile(values, p, first, rows, p->n + column);
        for (int at = 0; at < 2 * rows; at++) {
            bf16 *to = p->out + (first + at / 2) * p->n + column + at % 2 * 16;
            __m512 sum = sums[at / 2][at % 2];
            if (p->gated) sum *= values[at / 2][at % 2] / (1 + power_of_two(sum * -(float)M_LOG2E));
            if (p->added) sum += load(to);
            store(to, sum);
        }
    }
}

// out[m, n] = x[m, k] times the weight, which is laid out as [n / 32, k / 2, 32, 2].
// With `gain`, x is normed first. With `gated`, the weight has 2n rows: gates, then values.
// With `added`, the product is added to out.
int linear(bf16 *out, const bf16 *x, const bf16 *weight, const bf16 *bias, const bf16 *gain,
           long m, long n, long k, float epsilon, int gated, int added, int threads) {
    bf16 *normed = gain ? malloc(m * k * sizeof(bf16)) : NULL;
    if (gain && !normed) return -1;
    for (long row = 0; gain && row < m; row++)
        rms_norm(normed + row * k, x + row * k, gain, k, epsilon);
    Product product = {out, gain ? normed : x, weight, bias, m, n, k, gated, added};
    in_parallel(fill_columns, &product, n / COLUMNS, threads);
    free(normed);
    return 0;
}
