// bfloat16 matrix products for CPUs with AVX512-BF16, with the norm, gate and residual fused in.
// A row's sums have the same order whatever rows are beside it, so batching cannot change them.
#include <immintrin.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>

typedef uint16_t bf16;
enum { COLUMNS = 32, ROWS = 12, PREFETCH = 2048 };

static inline __m512 load(const bf16 *from) {
    __m256i bits = _mm256_loadu_si256((const __m256i *)from);
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(bits), 16));
}

static inline void store(bf16 *to, __m512 values) {
    _mm256_storeu_si256((__m256i *)to, (__m256i)_mm512_cvtneps_pbh(values));
}

static void norm_row(bf16 *out, const bf16 *x, const bf16 *gain, long k, float epsilon) {
    __m512 squares = _mm512_setzero_ps();
    for (long at = 0; at < k; at += 16) squares += load(x + at) * load(x + at);
    float scale = 1 / sqrtf(_mm512_reduce_add_ps(squares) / k + epsilon);
    for (long at = 0; at < k; at += 16) store(out + at, load(x + at) * scale * load(gain + at));
}

static inline __m512 silu(__m512 x) {
    // exp(-x) = 2^whole * 2^part, the second from its series.
    __m512 power = _mm512_min_ps(x * -1.44269504f, _mm512_set1_ps(120));
    __m512 whole = _mm512_roundscale_ps(power, 0), t = (power - whole) * 0.69314718f;
    __m512 part = 1 + t * (1 + t * (1.f / 2 + t * (1.f / 6 + t * (1.f / 24 + t * (1.f / 120)))));
    return x / (1 + _mm512_scalef_ps(part, whole));
}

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
            __m512bh pair = (__m512bh)_mm512_set1_epi32(*(const int32_t *)(x + row * k + at));
            sums[row][0] = _mm512_dpbf16_ps(sums[row][0], left, pair);
            sums[row][1] = _mm512_dpbf16_ps(sums[row][1], right, pair);
        }
    }
#pragma GCC unroll 12
    for (int row = 0; row < rows; row++) out[row][0] = sums[row][0], out[row][1] = sums[row][1];
}

static void tile(__m512 (*out)[2], const bf16 *x, const bf16 *weight, const bf16 *bias,
                 long column, long k, int rows) {
#define CASE(n) case n: multiply(out, x, weight + column * k, k, n); break;
    switch (rows) {
        CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6)
        CASE(7) CASE(8) CASE(9) CASE(10) CASE(11) CASE(12)
    }
    for (int at = 0; bias && at < 2 * rows; at++)
        out[at / 2][at % 2] += load(bias + column + at % 2 * 16);
}

// out[m, n] = x[m, k] times the weight, which is laid out as [n / 32, k / 2, 32, 2].
// With `gain`, x is normed first. With `gated`, the weight has 2n rows: gates, then values.
// With `added`, the product is added to out.
int linear(bf16 *out, const bf16 *x, const bf16 *weight, const bf16 *bias, const bf16 *gain,
           long m, long n, long k, float epsilon, int gated, int added, int threads) {
    bf16 *normed = gain ? malloc(m * k * sizeof(bf16)) : NULL;
    if (gain && !normed) return -1;
    for (long row = 0; gain && row < m; row++)
        norm_row(normed + row * k, x + row * k, gain, k, epsilon);
    if (gain) x = normed;

    // Dynamic, so that a thread that shares its core with a drafter simply does less.
#pragma omp parallel for schedule(guided) num_threads(threads)
    for (long column = 0; column < n; column += COLUMNS) {
        for (long first = 0; first < m; first += ROWS) {
            int rows = m - first < ROWS ? m - first : ROWS;
            __m512 sums[ROWS][2], values[ROWS][2];
            tile(sums, x + first * k, weight, bias, column, k, rows);
            if (gated) tile(values, x + first * k, weight, bias, n + column, k, rows);
            for (int at = 0; at < 2 * rows; at++) {
                bf16 *to = out + (first + at / 2) * n + column + at % 2 * 16;
                __m512 sum = sums[at / 2][at % 2];
                if (gated) sum = silu(sum) * values[at / 2][at % 2];
                if (added) sum += load(to);
                store(to, sum);
            }
        }
    }
    free(normed);
    return 0;
}
