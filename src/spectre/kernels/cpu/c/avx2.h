// Eight floats at a time, on CPUs with AVX2. A pair's values are widened, and multiplied in turn.
enum { VECTOR = 8, ROWS = 5, PARTS = 2 };

typedef __m256 floats;
typedef uint32_t pairs __attribute__((vector_size(32)));
typedef float operand;

static inline floats splat(float value) { return _mm256_set1_ps(value); }
static inline floats larger(floats a, floats b) { return _mm256_max_ps(a, b); }
static inline floats smaller(floats a, floats b) { return _mm256_min_ps(a, b); }
static inline floats nearest(floats x) { return _mm256_round_ps(x, _MM_FROUND_NO_EXC); }
static inline floats load_floats(const float *from) { return _mm256_loadu_ps(from); }
static inline pairs load_pairs(const bf16 *from) { return (pairs)_mm256_loadu_si256((void *)from); }

// Builds 2^power from its exponent bits, which have a bias of 127.
static inline floats times_two_to(floats x, floats power) {
    return x * (floats)((pairs)_mm256_cvtps_epi32(larger(power + 127, splat(0))) << 23);
}

static inline floats load(const bf16 *from) {
    return (floats)((pairs)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)from)) << 16);
}

// Rounds to the nearest, and a tie to the even.
static inline void store(bf16 *to, floats values) {
    pairs bits = (pairs)values;
    __m256i high = (__m256i)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
    __m128i low = _mm256_castsi256_si128(high);
    _mm_storeu_si128((__m128i *)to, _mm_packus_epi32(low, _mm256_extracti128_si256(high, 1)));
}

static inline void store_operands(operand *to, floats values) { _mm256_storeu_ps(to, values); }

static inline floats multiply_add(floats sum, pairs each, const operand *shared, int part) {
    floats widened = (floats)(part ? each & 0xFFFF0000 : each << 16);
    return _mm256_fmadd_ps(widened, splat(shared[part]), sum);
}

// Takes `these` where `mask` has a bit set, and `others` elsewhere.
static inline floats choose(unsigned mask, floats these, floats others) {
    pairs in_sign = mask << (pairs){31, 30, 29, 28, 27, 26, 25, 24};
    return _mm256_blendv_ps(others, these, (floats)in_sign);
}
