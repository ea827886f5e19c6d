// Vectors as wide as the instruction set that is being compiled for. What the compiler cannot
// derive from operators is in avx2.h and avx512.h, which offer the same functions.
#pragma once
#include <immintrin.h>
#include <stdint.h>
#include <string.h>

#define INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))
// Arrays of vectors stay in registers only if the loops over them are unrolled.
#define UNROLLED _Pragma("GCC unroll 16")
#define ROLLED _Pragma("GCC unroll 1")

#ifdef __AVX512VNNI__
constexpr int LANES = 16, REGISTERS = 32;
#else
constexpr int LANES = 8, REGISTERS = 16;
#endif

typedef uint16_t Half; // The bits of an f16.
typedef Half Halves __attribute__((vector_size(2 * LANES)));
typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES))); // Integers that may wrap around.
typedef uint16_t Shorts __attribute__((vector_size(4 * LANES)));
typedef int16_t SignedShorts __attribute__((vector_size(4 * LANES)));
typedef int8_t Bytes __attribute__((vector_size(4 * LANES)));

template <class T> INLINE T read(const void *from) {
    T value;
    memcpy(&value, from, sizeof value);
    return value;
}
template <class T> INLINE void write(void *to, T value) { memcpy(to, &value, sizeof value); }

INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Floats load(const float *from) { return read<Floats>(from); }
INLINE Floats to_floats(Bits x) { return __builtin_convertvector((Ints)x, Floats); }

// The address may lie past the end of anything.
INLINE void prefetch(uintptr_t address) { __builtin_prefetch((const void *)address, 0, 2); }

// Has the value computed by this point, in a register. Left free, compilers load all the operands
// of an unrolled loop first, and spill its sums.
INLINE void settle(auto &x) { asm volatile("" : "+v"(x)); }

// The sum of each of four vectors of eight.
INLINE __m128 sums(const __m256 x[4]) {
    __m256 a = _mm256_unpacklo_ps(x[0], x[1]) + _mm256_unpackhi_ps(x[0], x[1]);
    __m256 b = _mm256_unpacklo_ps(x[2], x[3]) + _mm256_unpackhi_ps(x[2], x[3]);
    __m256 c = _mm256_shuffle_ps(a, b, 0x4E) + _mm256_blend_ps(a, b, 0xCC);
    return _mm256_castps256_ps128(c) + _mm256_extractf128_ps(c, 1);
}

// Each lane holds the sum of 16 signed bytes, as two 16-bit halves.
INLINE __m128i sum_in_halves(const int8_t *bytes) {
    __m128i x = _mm_maddubs_epi16(_mm_set1_epi8(1), read<__m128i>(bytes));
    x = _mm_add_epi16(x, _mm_shuffle_epi32(x, 0x4E));
    return _mm_add_epi16(x, _mm_shuffle_epi32(x, 0xB1));
}

#ifdef __AVX512VNNI__
#include "avx512.h"
#else
#include "avx2.h"
#endif

INLINE Floats load(const Half *from) { return to_floats(read<Halves>(from)); }

// Takes 16 bytes of each of LANES rows, so that lane r of out[i] is the i-th 4 bytes of row r.
INLINE void transpose(const char *first, size_t stride, Bits out[4]) {
    Bits x[4];
    UNROLLED for (int r = 0; r < 4; r++) x[r] = load_rows(first + r * stride, stride);
    Bits a = zip_low(x[0], x[1]), b = zip_low(x[2], x[3]);
    Bits c = zip_high(x[0], x[1]), d = zip_high(x[2], x[3]);
    out[0] = zip_low_pairs(a, b), out[1] = zip_high_pairs(a, b);
    out[2] = zip_low_pairs(c, d), out[3] = zip_high_pairs(c, d);
}

// Of four vectors that lie as load_rows gives them, lane r gets the sum of row r's four lanes.
template <class Sum> INLINE Sum sum_rows(const Sum x[4]) {
    auto fold = [](auto low, auto high, Sum a, Sum b) {
        return (Sum)low((Bits)a, (Bits)b) + (Sum)high((Bits)a, (Bits)b);
    };
    Sum a = fold(zip_low, zip_high, x[0], x[1]), b = fold(zip_low, zip_high, x[2], x[3]);
    return fold(zip_low_pairs, zip_high_pairs, a, b);
}
