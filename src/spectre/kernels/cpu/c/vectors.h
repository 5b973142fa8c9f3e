// The vector operations that the kernels are made of, for whichever CPU they are built for.
//
// `pairs` has two neighbouring bfloat16 values in each of its LANES. A dot product takes PARTS
// calls of `multiply_add` for them, against two `operand`s that all lanes share. The sums of
// ROWS rows, two vectors each, fit in the registers.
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

// 2^x as 2^whole * 2^part, the second from its series. It is exactly 1 at 0, and 0 far below.
static inline floats power_of_two(floats x) {
    x = larger(smaller(x, splat(120)), splat(-200));
    floats whole = nearest(x), t = (x - whole) * (float)M_LN2;
    floats part = 1 + t * (1 + t * (1.f / 2 + t * (1.f / 6 + t * (1.f / 24 + t * (1.f / 120)))));
    return doubled(part, whole);
}

// What RMS normalisation multiplies x by, before its gain.
static inline float norm_scale(const bf16 *x, long size, float epsilon) {
    floats squares = splat(0);
    for (long at = 0; at < size; at += LANES) squares += load(x + at) * load(x + at);
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += squares[lane];
    return 1 / sqrtf(sum / size + epsilon);
}
