// The operations of simd.h for AVX2, with FMA and F16C.
#pragma once

// ---- Floats

INLINE Floats to_floats(Halves x) { return _mm256_cvtph_ps((__m128i)x); }
INLINE Floats load(const int8_t *from) {
    return to_floats((Bits)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)from)));
}
INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
INLINE Floats nearest_whole(Floats x) { return _mm256_round_ps(x, _MM_FROUND_NO_EXC); }
INLINE bool any_greater(Floats a, Floats b) {
    return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GT_OQ));
}
INLINE float greatest(Floats x) {
    __m128 half = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
    half = _mm_max_ps(half, _mm_movehl_ps(half, half));
    return _mm_cvtss_f32(_mm_max_ss(half, _mm_movehdup_ps(half)));
}

// A bit for each of 32 halves that has this pattern.
INLINE uint32_t matches(const Half *halves, Half pattern) {
    auto equal = [&](int i) { return (__m256i)(read<Shorts>(halves + i) == pattern); };
    __m256i bytes = _mm256_permute4x64_epi64(_mm256_packs_epi16(equal(0), equal(16)), 0xD8);
    return _mm256_movemask_epi8(bytes);
}

// Rounds 32 floats, which the factor brings within ±127.
INLINE void round_to_bytes(const float *from, float factor, int8_t *to) {
    __m256i x[4];
    UNROLLED for (int i = 0; i < 4; i++) x[i] = _mm256_cvtps_epi32(load(from + 8 * i) * factor);
    __m256i bytes =
        _mm256_packs_epi16(_mm256_packs_epi32(x[0], x[1]), _mm256_packs_epi32(x[2], x[3]));
    write(to, _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}

// ---- Rearranging

// Each 16 bytes of the vector come from another row: this one, and every fourth after it.
INLINE Bits load_rows(const char *first, size_t stride) {
    return (Bits)_mm256_set_m128i(read<__m128i>(first + 4 * stride), read<__m128i>(first));
}
INLINE Bits repeat_16_bytes(const void *from) {
    return (Bits)_mm256_broadcastsi128_si256(read<__m128i>(from));
}

// Within each 16 bytes, lanes and then pairs of lanes are taken in turn from a and b.
INLINE Bits zip_low(Bits a, Bits b) { return (Bits)_mm256_unpacklo_epi32((__m256i)a, (__m256i)b); }
INLINE Bits zip_high(Bits a, Bits b) { return (Bits)_mm256_unpackhi_epi32((__m256i)a, (__m256i)b); }
INLINE Bits zip_low_pairs(Bits a, Bits b) {
    return (Bits)_mm256_unpacklo_epi64((__m256i)a, (__m256i)b);
}
INLINE Bits zip_high_pairs(Bits a, Bits b) {
    return (Bits)_mm256_unpackhi_epi64((__m256i)a, (__m256i)b);
}

// Each byte of `indices` picks one of the 16 bytes of `table` that lie where it does.
INLINE Bits look_up(Bits table, Bits indices) {
    return (Bits)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
}

// Copies one byte of each lane to all four of its bytes.
INLINE Bits repeat_byte(Bits x, int byte) {
    return look_up(x, (Bits{0, 4, 8, 12, 0, 4, 8, 12} + byte) * 0x01010101);
}

// Four bytes in every lane. The float form of the instruction is a plain load on every CPU.
INLINE Bits broadcast(const void *from) {
    Bits x;
    asm("vbroadcastss %1, %0" : "=x"(x) : "m"(*(const uint32_t *)from));
    return x;
}

// ---- Integer products

// In each lane, the sum of two products of signed 16-bit numbers.
INLINE Bits multiply_pairs(Bits a, Bits b) {
    return (Bits)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}

// A Dot is, in each lane, a running sum of products of unsigned and signed bytes. AVX2 keeps it as
// two 16-bit halves, since widening costs as much as multiplying. The halves may wrap around on the
// way, but each must fit in the end, and a pair of products must fit at once.
typedef Shorts Dot;
constexpr int DOT_BITS = 16;

INLINE Dot add_products(Dot sum, Bits unsigned_bytes, Bits signed_bytes) {
    return sum + (Dot)_mm256_maddubs_epi16((__m256i)unsigned_bytes, (__m256i)signed_bytes);
}

// One signed byte of each lane, as a factor for `scaled`.
INLINE Bits factor_from(Bits x, int byte) {
    return (Bits)((SignedShorts)repeat_byte(x, byte) >> 8);
}
INLINE Bits scaled(Dot sum, Bits factor) { return multiply_pairs((Bits)sum, factor); }
INLINE Bits widened(Dot sum) { return scaled(sum, Bits{} + 0x00010001); }

// One lane of the Dot of -offset and these bytes.
template <int length> INLINE uint32_t offset_correction(int offset, const int8_t *bytes) {
    __m128i sum = {};
    for (int i = 0; i < length; i += 16) sum = _mm_add_epi16(sum, sum_in_halves(bytes + i));
    return _mm_cvtsi128_si32(_mm_mullo_epi16(sum, _mm_set1_epi16(-offset)));
}

// Adds four products of signed bytes to each whole lane. `b` must not hold -128.
INLINE Bits add_signed_products(Bits sum, Bits a, Bits b) {
    __m256i sizes = _mm256_abs_epi8((__m256i)a), signs = _mm256_sign_epi8((__m256i)b, (__m256i)a);
    return sum + widened((Dot)_mm256_maddubs_epi16(sizes, signs));
}
