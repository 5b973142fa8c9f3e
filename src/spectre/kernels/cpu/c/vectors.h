// The vector operations that the kernels are made of, for whichever CPU they are built for.
//
// `floats` holds VECTOR floats, and `pairs` holds VECTOR pairs of neighbouring bfloat16 values.
// Multiplying every pair by the same two `operand`s takes PARTS calls of `multiply_add`. The
// registers have room for the sums of ROWS rows, at two vectors a row.
#include <immintrin.h>
#include <math.h>
#include <stdint.h>

typedef uint16_t bf16;
enum { LINE = 32 };  // values in a cache line

#ifdef __AVX512BF16__
#include "avx512.h"
#else
#include "avx2.h"
#endif

static inline float as_float(bf16 value) {
    union { uint32_t bits; float value; } widened = {(uint32_t)value << 16};
    return widened.value;
}

static inline float sum_of(floats x) {
    float sum = 0;
    for (int at = 0; at < VECTOR; at++) sum += x[at];
    return sum;
}

// 2^x, as 2^whole times a Taylor series for the rest. It is exactly 1 at 0, and exactly 0 far
// below that. x is clamped first, so that the result cannot overflow.
static inline floats power_of_two(floats x) {
    // Given a NaN, `smaller` and `larger` return their second argument. With x there, a NaN stays
    // one and reaches the sampler, which reports it.
    x = larger(splat(-200), smaller(splat(120), x));
    floats whole = nearest(x), t = (x - whole) * (float)M_LN2;
    floats part = 1 + t * (1 + t * (1.f / 2 + t * (1.f / 6 + t * (1.f / 24 + t * (1.f / 120)))));
    return times_two_to(part, whole);
}

// What RMS normalisation multiplies x by, before its gain.
static inline float norm_scale(const bf16 *x, long size, float epsilon) {
    floats squares = splat(0);
    for (long at = 0; at < size; at += VECTOR) squares += load(x + at) * load(x + at);
    return 1 / sqrtf(sum_of(squares) / size + epsilon);
}

static inline floats sigmoid(floats x) { return 1 / (1 + power_of_two(x * -(float)M_LOG2E)); }
