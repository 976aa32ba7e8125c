/* The pass in 256-bit vectors. module.c calls it only on a processor that has them. */

#include "pass.h"

#ifdef __x86_64__

#include <immintrin.h>
#include <math.h>
#include <string.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define PASS avx2_pass
#define LANES 4

typedef double Doubles __attribute__((vector_size(32)));
typedef int64_t Flags __attribute__((vector_size(32)));

typedef struct {
    __m128 low, high;
} Floats;

INLINE __m128i load_bits(const char *from) {
    __m128i bits;
    memcpy(&bits, from, sizeof bits);
    return bits;
}

INLINE Floats load_bfloat16(const char *from) {
    __m128i bits = load_bits(from), zeros = _mm_setzero_si128();
    return (Floats){(__m128)_mm_unpacklo_epi16(zeros, bits),
                    (__m128)_mm_unpackhi_epi16(zeros, bits)};
}

INLINE Floats load_float16(const char *from) {
    __m256 all = _mm256_cvtph_ps(load_bits(from));
    return (Floats){_mm256_castps256_ps128(all), _mm256_extractf128_ps(all, 1)};
}

INLINE Floats load_float32(const char *from) {
    return (Floats){(__m128)load_bits(from), (__m128)load_bits(from + sizeof(__m128))};
}

INLINE void widen(Floats narrow, Doubles wide[2]) {
    wide[0] = _mm256_cvtps_pd(narrow.low);
    wide[1] = _mm256_cvtps_pd(narrow.high);
}

INLINE Flags load_flags(const uint8_t *from) {
    int32_t bytes;
    memcpy(&bytes, from, sizeof bytes);
    return (Flags)((Flags)_mm256_cvtepu8_epi64(_mm_cvtsi32_si128(bytes)) > 0);
}

INLINE Doubles multiply_add(Doubles x, Doubles y, Doubles sum) {
    return _mm256_fmadd_pd(x, y, sum);
}

INLINE Doubles larger(Doubles x, Doubles y) { return _mm256_max_pd(x, y); }

#include "pieces.h"

#ifdef __clang__
#pragma clang attribute pop
#endif

#endif
