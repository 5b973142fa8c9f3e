// Sixteen floats at a time, on CPUs with AVX512-BF16. One instruction multiplies a pair of values.
enum { VECTOR = 16, ROWS = 12, PARTS = 1 };

typedef __m512 floats;
typedef __m512i pairs;
typedef bf16 operand;

static inline floats splat(float value) { return _mm512_set1_ps(value); }
static inline floats larger(floats a, floats b) { return _mm512_max_ps(a, b); }
static inline floats smaller(floats a, floats b) { return _mm512_min_ps(a, b); }
static inline floats nearest(floats x) { return _mm512_roundscale_ps(x, 0); }
static inline floats times_two_to(floats x, floats power) { return _mm512_scalef_ps(x, power); }
static inline floats load_floats(const float *from) { return _mm512_loadu_ps(from); }
static inline pairs load_pairs(const bf16 *from) { return _mm512_loadu_si512(from); }

static inline floats load(const bf16 *from) {
    __m256i bits = _mm256_loadu_si256((const __m256i *)from);
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(bits), 16));
}

static inline void store(bf16 *to, floats values) {
    _mm256_storeu_si256((__m256i *)to, (__m256i)_mm512_cvtneps_pbh(values));
}

static inline void store_operands(operand *to, floats values) { store(to, values); }

static inline floats multiply_add(floats sum, pairs each, const operand *shared, int part) {
    __m512i both = _mm512_set1_epi32(*(const int32_t *)shared);
    return _mm512_dpbf16_ps(sum, (__m512bh)each, (__m512bh)both);
}

// Takes `these` where `mask` has a bit set, and `others` elsewhere.
static inline floats choose(unsigned mask, floats these, floats others) {
    return _mm512_mask_mov_ps(others, mask, these);
}
