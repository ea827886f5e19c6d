// The operations of simd.h for AVX-512 with VNNI. avx2.h says what each does.
#pragma once

// ---- Floats

INLINE Floats to_floats(Halves x) { return _mm512_cvtph_ps((__m256i)x); }
INLINE Floats load(const int8_t *from) {
    return to_floats((Bits)_mm512_cvtepi8_epi32(read<__m128i>(from)));
}
INLINE Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Floats min(Floats a, Floats b) { return _mm512_min_ps(a, b); }
INLINE Floats nearest_whole(Floats x) { return _mm512_roundscale_ps(x, _MM_FROUND_NO_EXC); }
INLINE bool any_greater(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ); }
INLINE float greatest(Floats x) { return _mm512_reduce_max_ps(x); }

INLINE __m128 sums(const Floats x[4]) {
    __m256 folded[4];
    UNROLLED for (int i = 0; i < 4; i++) {
        folded[i] = _mm512_castps512_ps256(x[i]) + _mm512_extractf32x8_ps(x[i], 1);
    }
    return sums(folded);
}

INLINE uint32_t matches(const Half *halves, Half pattern) {
    return _mm512_cmpeq_epi16_mask(read<__m512i>(halves), _mm512_set1_epi16(pattern));
}

INLINE void round_to_bytes(const float *from, float factor, int8_t *to) {
    UNROLLED for (int i = 0; i < 32; i += LANES) {
        write(to + i, _mm512_cvtsepi32_epi8(_mm512_cvtps_epi32(load(from + i) * factor)));
    }
}

// ---- Rearranging

INLINE Bits load_rows(const char *first, size_t stride) {
    auto row = [&](int i) { return read<__m128i>(first + i * stride); };
    __m256i low = _mm256_set_m128i(row(4), row(0)), high = _mm256_set_m128i(row(12), row(8));
    return (Bits)_mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
}
INLINE Bits repeat_16_bytes(const void *from) {
    return (Bits)_mm512_broadcast_i32x4(read<__m128i>(from));
}

INLINE Bits zip_low(Bits a, Bits b) { return (Bits)_mm512_unpacklo_epi32((__m512i)a, (__m512i)b); }
INLINE Bits zip_high(Bits a, Bits b) { return (Bits)_mm512_unpackhi_epi32((__m512i)a, (__m512i)b); }
INLINE Bits zip_low_pairs(Bits a, Bits b) {
    return (Bits)_mm512_unpacklo_epi64((__m512i)a, (__m512i)b);
}
INLINE Bits zip_high_pairs(Bits a, Bits b) {
    return (Bits)_mm512_unpackhi_epi64((__m512i)a, (__m512i)b);
}

INLINE Bits look_up(Bits table, Bits indices) {
    return (Bits)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices);
}

INLINE Bits repeat_byte(Bits x, int byte) {
    return look_up(x,
                   (Bits{0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12} + byte) * 0x01010101);
}

INLINE Bits broadcast(const void *from) { return Bits{} + read<uint32_t>(from); }

// ---- Integer products

INLINE Bits multiply_pairs(Bits a, Bits b) {
    return (Bits)_mm512_madd_epi16((__m512i)a, (__m512i)b);
}

// VNNI adds four products to a whole lane in one instruction.
typedef Bits Dot;
constexpr int DOT_BITS = 32;

INLINE Dot add_products(Dot sum, Bits unsigned_bytes, Bits signed_bytes) {
    return (Dot)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)unsigned_bytes, (__m512i)signed_bytes);
}

INLINE Bits factor_from(Bits x, int byte) { return (Bits)((Ints)(x << (24 - 8 * byte)) >> 24); }
INLINE Bits scaled(Dot sum, Bits factor) { return sum * factor; }
INLINE Bits widened(Dot sum) { return sum; }

template <int length> INLINE uint32_t offset_correction(int offset, const int8_t *bytes) {
    __m128i sum = {};
    for (int i = 0; i < length; i += 16) sum = _mm_add_epi16(sum, sum_in_halves(bytes + i));
    return _mm_cvtsi128_si32(_mm_madd_epi16(sum, _mm_set1_epi16(-offset)));
}
