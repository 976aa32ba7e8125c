/* The pass in 128-bit vectors, which the compiler turns into NEON on Arm and SSE2 on x86. */

#include <string.h>

#include "pass.h"

#define PASS portable_pass
#define LANES 2

typedef double Doubles __attribute__((vector_size(16)));
typedef int64_t Flags __attribute__((vector_size(16)));
typedef float Floats __attribute__((vector_size(16)));
typedef double FourDoubles __attribute__((vector_size(32)));

INLINE Floats load_float32(const char *from) {
    Floats floats;
    memcpy(&floats, from, sizeof floats);
    return floats;
}

INLINE void widen(Floats narrow, Doubles wide[2]) {
    FourDoubles all = __builtin_convertvector(narrow, FourDoubles);
    wide[0] = (Doubles){all[0], all[1]};
    wide[1] = (Doubles){all[2], all[3]};
}

INLINE Flags load_flags(const uint8_t *from) { return -(Flags){from[0] != 0, from[1] != 0}; }

#ifdef __aarch64__

/* Arm has an instruction for each of these, which compilers do not always find. */
#include <arm_neon.h>

INLINE uint16x4_t load_halves(const char *from) {
    return vreinterpret_u16_u8(vld1_u8((const uint8_t *)from));
}

INLINE Floats load_bfloat16(const char *from) { return (Floats)vshll_n_u16(load_halves(from), 16); }

INLINE Floats load_float16(const char *from) {
    return (Floats)vcvt_f32_f16(vreinterpret_f16_u16(load_halves(from)));
}

INLINE Doubles multiply_add(Doubles x, Doubles y, Doubles sum) { return vfmaq_f64(sum, x, y); }

INLINE Doubles larger(Doubles x, Doubles y) { return vmaxq_f64(x, y); }

#else

typedef uint32_t Words __attribute__((vector_size(16)));
typedef uint16_t Halves __attribute__((vector_size(8)));

INLINE Words load_halves(const char *from) {
    Halves halves;
    memcpy(&halves, from, sizeof halves);
    return __builtin_convertvector(halves, Words);
}

INLINE Floats load_bfloat16(const char *from) { return (Floats)(load_halves(from) << 16); }

/* Moves the bits into place, then corrects the exponent's bias by a product, which is exact. */
INLINE Floats load_float16(const char *from) {
    Words bits = load_halves(from);
    Words magnitude = (Words)((Floats)((bits & 0x7fff) << 13) * 0x1p112f);
    Words is_special = (Words)((bits & 0x7c00) == 0x7c00);
    return (Floats)(magnitude | (is_special & 0x7f800000) | (bits & 0x8000) << 16);
}

INLINE Doubles multiply_add(Doubles x, Doubles y, Doubles sum) { return x * y + sum; }

INLINE Doubles larger(Doubles x, Doubles y) {
    Flags is_x = (Flags)(x > y);
    return (Doubles)(((Flags)x & is_x) | ((Flags)y & ~is_x));
}

#endif

#include "pieces.h"
