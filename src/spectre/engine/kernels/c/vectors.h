// Sixteen floats at a time, on CPUs with AVX512-BF16.
#include <immintrin.h>
#include <math.h>
#include <stdint.h>

typedef uint16_t bf16;

static inline __m512 load(const bf16 *from) {
    __m256i bits = _mm256_loadu_si256((const __m256i *)from);
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(bits), 16));
}

static inline void store(bf16 *to, __m512 values) {
    _mm256_storeu_si256((__m256i *)to, (__m256i)_mm512_cvtneps_pbh(values));
}

// Two neighbouring values in every lane, as the dot-product instruction takes them.
static inline __m512bh pair(const bf16 *from) {
    return (__m512bh)_mm512_set1_epi32(*(const int32_t *)from);
}

// 2^x as 2^whole * 2^part, the second from its series. It is exactly 1 at 0, and 0 far below.
static inline __m512 power_of_two(__m512 x) {
    x = _mm512_max_ps(_mm512_min_ps(x, _mm512_set1_ps(120)), _mm512_set1_ps(-200));
    __m512 whole = _mm512_roundscale_ps(x, 0), t = (x - whole) * (float)M_LN2;
    __m512 part = 1 + t * (1 + t * (1.f / 2 + t * (1.f / 6 + t * (1.f / 24 + t * (1.f / 120)))));
    return _mm512_scalef_ps(part, whole);
}

static inline void rms_norm(bf16 *out, const bf16 *x, const bf16 *gain, long size, float epsilon) {
    __m512 squares = _mm512_setzero_ps();
    for (long at = 0; at < size; at += 16) squares += load(x + at) * load(x + at);
    float scale = 1 / sqrtf(_mm512_reduce_add_ps(squares) / size + epsilon);
    for (long at = 0; at < size; at += 16) store(out + at, load(x + at) * scale * load(gain + at));
}
