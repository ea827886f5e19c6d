// The quantised formats of weights. Each has:
//
//   LENGTH, BYTES   the weights in a block, and its size
//   Activations     the block of a column that meets it, with a method quantise(floats)
//   multiply        adds the product of a panel's block and each column's to out[column]
#pragma once
#include "panel.h"

INLINE Bits low_nibbles(Bits x) { return x & 0x0F0F0F0F; }
INLINE Bits high_nibbles(Bits x) { return x >> 4 & 0x0F0F0F0F; }

// Rounds as ggml does, to ±127 by the largest magnitude, and gives the scale.
template <int length> INLINE float round_block(const float *x, int8_t *quants) {
    Floats largest = {};
    for (int i = 0; i < length; i += LANES)
        largest = max(largest, (Floats)((Bits)load(x + i) & 0x7FFFFFFF));
    float magnitude = greatest(largest), factor = magnitude > 1e-36f ? 127 / magnitude : 0;
    for (int i = 0; i < length; i += 32) round_to_bytes(x + i, factor, quants + i);
    return magnitude / 127;
}

// ---- Blocks of 32, where a weight is scale * (quant - OFFSET)

// A Layout's `unpack` gives the quants, and returns the scale.
template <class Layout> struct OffsetFormat {
    static constexpr int LENGTH = 32, BYTES = Layout::BYTES;

    struct Activations {
        int8_t quants[32];
        uint32_t correction; // A Dot that begins with it has signed weights, and so fits.
        float scale;

        INLINE void quantise(const float *x) {
            scale = round_block<32>(x, quants);
            correction = offset_correction<32>(Layout::OFFSET, quants);
        }
    };

    template <bool single>
    static INLINE void multiply(const Panel<single> &panel, const Activations *x, Floats *out) {
        prefetch_next<BYTES>(panel);
        Bits quants[8];
        Floats scale = Layout::unpack(panel, quants);
        ROLLED for (int c = 0; c < panel.columns(); c++) {
            Dot sum = dot<8>(panel, quants, x[c].quants, (Dot)broadcast(&x[c].correction));
            out[c] += to_floats(widened(sum)) * (scale * x[c].scale);
        }
    }
};

// 16 bytes hold weights 0 to 15 in their low nibbles, and 16 to 31 in their high ones.
INLINE void unpack_nibbles(const auto &panel, int offset, Bits quants[8]) {
    load_quants<4>(panel, offset, quants);
    UNROLLED for (int i = 0; i < 4; i++) {
        quants[i + 4] = high_nibbles(quants[i]), quants[i] = low_nibbles(quants[i]);
    }
}

// An f16 scale, and nibbles.
struct Q4_0Layout {
    static constexpr int BYTES = 18, OFFSET = 8;

    static INLINE Floats unpack(const auto &panel, Bits quants[8]) {
        unpack_nibbles(panel, 2, quants);
        return panel.f16(0);
    }
};

// An f16 scale, the fifth bits of the 32 weights, and nibbles.
struct Q5_0Layout {
    static constexpr int BYTES = 22, OFFSET = 16;

    template <bool single> static INLINE Floats unpack(const Panel<single> &panel, Bits quants[8]) {
        static constexpr uint8_t BYTE[32] = {0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1,
                                             2, 2, 2, 2, 2, 2, 2, 2, 3, 3, 3, 3, 3, 3, 3, 3};
        static constexpr uint8_t BIT[16] = {1, 2, 4, 8, 16, 32, 64, 128,
                                            1, 2, 4, 8, 16, 32, 64, 128};
        unpack_nibbles(panel, 6, quants);
        Bits fifths[4];
        load_quants<4>(panel, 2, fifths);
        UNROLLED for (int i = 0; i < 8; i++) {
            Bits byte = single ? look_up(fifths[i % 4], repeat_16_bytes(BYTE + i / 4 * 16))
                               : repeat_byte(fifths[0], i / 2);
            Bits bit = single ? repeat_16_bytes(BIT) : Bits{} + read<uint32_t>(BIT + i % 2 * 4);
            quants[i] |= (Bits)((Bytes)(byte & bit) == (Bytes)bit) & 0x10101010;
        }
        return panel.f16(0);
    }
};

// An 8-bit exponent, and nibbles that are 4-bit floats. Doubled, those are integers within ±12.
struct Mxfp4Layout {
    static constexpr int BYTES = 17, OFFSET = 12;

    static INLINE Floats unpack(const auto &panel, Bits quants[8]) {
        static constexpr uint8_t VALUES[] = {12, 13, 14, 15, 16, 18, 20, 24,
                                             12, 11, 10, 9,  8,  6,  4,  0};
        unpack_nibbles(panel, 1, quants);
        UNROLLED for (int i = 0; i < 8; i++) {
            quants[i] = look_up(repeat_16_bytes(VALUES), quants[i]);
        }
        Bits head[4];
        panel.words(0, head);
        Ints exponent = (Ints)(head[0] & 0xFF);
        return (Floats)(((exponent - 1) & (exponent > 0)) << 23); // Under 2^-126 counts as zero.
    }
};

using Q4_0 = OffsetFormat<Q4_0Layout>;
using Q5_0 = OffsetFormat<Q5_0Layout>;
using Mxfp4 = OffsetFormat<Mxfp4Layout>;

// ---- Q8_0: an f16 scale and 32 signed bytes

// From so many columns on, WideQ8_0 is the faster.
constexpr int WIDE_COLUMNS = 4;

#ifdef __AVX512VNNI__

struct Q8_0Layout {
    static constexpr int BYTES = 34, OFFSET = 128;

    static INLINE Floats unpack(const auto &panel, Bits quants[8]) {
        load_quants<8>(panel, 2, quants);
        UNROLLED for (int i = 0; i < 8; i++) quants[i] ^= 0x80808080;
        return panel.f16(0);
    }
};

using Q8_0 = OffsetFormat<Q8_0Layout>;
using WideQ8_0 = Q8_0;

#else // Such weights are too large for a Dot of 16-bit halves.

// There is nothing to unpack, but each vector takes two multiplications.
struct Q8_0 {
    static constexpr int LENGTH = 32, BYTES = 34;

    struct Activations {
        int8_t quants[32];
        float scale;

        INLINE void quantise(const float *x) { scale = round_block<32>(x, quants); }
    };

    static INLINE void multiply(const auto &panel, const Activations *x, Floats *out) {
        prefetch_next<BYTES>(panel);
        Bits quants[8];
        load_quants<8>(panel, 2, quants);
        Floats scale = panel.f16(0);
        ROLLED for (int c = 0; c < panel.columns(); c++) {
            Bits sum = dot<8, add_signed_products>(panel, quants, x[c].quants, Bits{});
            out[c] += to_floats(sum) * (scale * x[c].scale);
        }
    }
};

// Half of the multiplications become additions, for which CPUs have more ports, by Winograd's
// identity: w0 x0 + w1 x1 = (w0 + x1)(w1 + x0) - w0 w1 - x0 x1. The last two terms are computed
// once for a row and once for a column. The factors need 16 bits, so a block takes two passes.
struct WideQ8_0 {
    static constexpr int LENGTH = 32, BYTES = 34;

    static INLINE Bits odd_bytes(Bits x) { return (Bits)((SignedShorts)x >> 8); }
    static INLINE Bits even_bytes(Bits x) { return odd_bytes((Bits)((Shorts)x << 8)); }

    struct Activations {
        int16_t even[16], odd[16];
        uint32_t correction;
        float scale;

        INLINE void quantise(const float *x) {
            int8_t quants[32];
            scale = round_block<32>(x, quants);
            Bits evens = even_bytes(read<Bits>(quants)), odds = odd_bytes(read<Bits>(quants));
            write(even, evens), write(odd, odds);
            Bits products = multiply_pairs(evens, odds);
            correction = 0;
            for (int i = 0; i < LANES; i++) correction -= products[i];
        }
    };

    struct HalfBlock {
        Bits even[4], odd[4];
        int half;

        INLINE HalfBlock(const auto &panel, int half, Bits &correction) : half(half) {
            panel.words(2 + 16 * half, odd);
            UNROLLED for (int i = 0; i < 4; i++) {
                even[i] = even_bytes(odd[i]), odd[i] = odd_bytes(odd[i]);
                correction -= multiply_pairs(even[i], odd[i]);
            }
        }
        INLINE Bits times(const Activations &x) const {
            Bits sum = {};
            UNROLLED for (int i = 0; i < 4; i++) {
                Shorts a = (Shorts)even[i] + (Shorts)broadcast(x.odd + 8 * half + 2 * i);
                Shorts b = (Shorts)odd[i] + (Shorts)broadcast(x.even + 8 * half + 2 * i);
                sum += multiply_pairs((Bits)a, (Bits)b);
            }
            return sum;
        }
    };

    static INLINE void multiply(const auto &panel, const Activations *x, Floats *out) {
        prefetch_next<BYTES>(panel);
        Bits sums[MAX_COLUMNS], correction = {};
        HalfBlock first(panel, 0, correction);
        ROLLED for (int c = 0; c < panel.columns(); c++) {
            sums[c] = first.times(x[c]) + broadcast(&x[c].correction);
        }
        HalfBlock second(panel, 1, correction);
        Floats scale = panel.f16(0);
        ROLLED for (int c = 0; c < panel.columns(); c++) {
            out[c] += to_floats(second.times(x[c]) + sums[c] + correction) * (scale * x[c].scale);
        }
    }
};

#endif

// ---- Blocks of 256, whose sub-blocks have small integer scales

// Q4_K and Q5_K. A weight is d * scale * quant - dmin * min, in eight sub-blocks of 32. A block has
// d and dmin in f16; 12 bytes of 6-bit scales and mins; for Q5_K, 32 bytes in which bit j belongs
// to sub-block j; and four runs of 32 bytes, each with one sub-block in its low nibbles and the
// next in its high ones.
template <int bits> struct MinFormat {
    static constexpr int LENGTH = 256, BYTES = 16 + 32 * bits, NIBBLES = BYTES - 128;

    struct Activations {
        int8_t quants[256];
        int16_t sums[8]; // Of sub-blocks 0, 2, 1, 3, 4, 6, 5, 7, as the mins come out in pairs.
        float scale;

        INLINE void quantise(const float *x) {
            scale = round_block<256>(x, quants);
            for (int j = 0; j < 8; j++) {
                int sum = 0;
                for (int i = 0; i < 32; i++) sum += quants[32 * j + i];
                sums[(j & 4) | (j & 1) << 1 | (j & 2) >> 1] = sum;
            }
        }
    };

    // A 16-bit half of a Dot holds 16 products with 4-bit quants, but only 8 with 5-bit ones.
    static INLINE Bits sub_block(const auto &panel, const Bits quants[8], const int8_t *x,
                                 Bits scale) {
        if (bits == 4 || DOT_BITS == 32) return scaled(dot<8>(panel, quants, x), scale);
        return scaled(dot<4>(panel, quants, x), scale) +
               scaled(dot<4>(panel, quants + 4, x + 16), scale);
    }

    static INLINE void multiply(const auto &panel, const Activations *x, Floats *out) {
        Bits head[4], fifths[8], sums[MAX_COLUMNS];
        panel.words(0, head);
        if (bits == 5) load_quants<8>(panel, 16, fifths);
        // The first four of each are the low 6 bits of a word's bytes; the others take the top 2.
        Bits scales[2] = {head[1] & 0x3F3F3F3F, low_nibbles(head[3]) | (head[1] >> 2 & 0x30303030)};
        Bits mins[2] = {head[2] & 0x3F3F3F3F, high_nibbles(head[3]) | (head[2] >> 2 & 0x30303030)};
        UNROLLED for (int run = 0; run < 4; run++) {
            Bits packed[8];
            load_quants<8>(panel, NIBBLES + 32 * run, packed);
            UNROLLED for (int j = 2 * run; j < 2 * run + 2; j++) {
                prefetch_next<BYTES, 8>(panel, j);
                Bits quants[8], scale = factor_from(scales[j / 4], j % 4);
                UNROLLED for (int i = 0; i < 8; i++) {
                    quants[i] = j % 2 ? high_nibbles(packed[i]) : low_nibbles(packed[i]);
                    if (bits == 5) quants[i] |= fifths[i] >> j << 4 & 0x10101010;
                }
                ROLLED for (int c = 0; c < panel.columns(); c++) {
                    Bits sum = sub_block(panel, quants, x[c].quants + 32 * j, scale);
                    sums[c] = j ? sums[c] + sum : sum;
                }
            }
        }
        Bits pairs[4];
        UNROLLED for (int i = 0; i < 4; i++) pairs[i] = mins[i / 2] >> 8 * (i % 2) & 0x00FF00FF;
        Floats d = to_floats(__builtin_convertvector(head[0], Halves));
        Floats dmin = to_floats(__builtin_convertvector(head[0] >> 16, Halves));
        ROLLED for (int c = 0; c < panel.columns(); c++) {
            Bits offsets = {};
            UNROLLED for (int i = 0; i < 4; i++) {
                offsets += multiply_pairs(pairs[i], broadcast(x[c].sums + 2 * i));
            }
            out[c] += (d * to_floats(sums[c]) - dmin * to_floats(offsets)) * x[c].scale;
        }
    }
};

using Q4_K = MinFormat<4>;
using Q5_K = MinFormat<5>;

// A weight is d * scale * (quant - 32), in 16 sub-blocks of 16. A block has 128 bytes of nibbles,
// 64 bytes of high pairs of bits, 16 signed scales, and d in f16. In each half of a block, weight
// 32k + i has nibble k / 2 of byte 32 (k % 2) + i, and pair k of byte i.
struct Q6_K {
    static constexpr int LENGTH = 256, BYTES = 210;

    struct Activations {
        int8_t quants[256];
        uint32_t corrections[16]; // A Dot that begins with one has signed weights, and so fits.
        float scale;

        INLINE void quantise(const float *x) {
            scale = round_block<256>(x, quants);
            for (int j = 0; j < 16; j++)
                corrections[j] = offset_correction<16>(32, quants + 16 * j);
        }
    };

    static INLINE Dot sub_block(const auto &panel, const Bits quants[4], const Activations &x,
                                int j) {
        return dot<4>(panel, quants, x.quants + 16 * j, (Dot)broadcast(x.corrections + j));
    }

    static INLINE void multiply(const auto &panel, const Activations *x, Floats *out) {
        Bits scales[4], sums[MAX_COLUMNS];
        panel.words(192, scales);
        UNROLLED for (int quarter = 0; quarter < 4; quarter++) {
            int half = quarter / 2, side = quarter % 2; // i is 16 * side to 16 * side + 15.
            Bits pairs[4];
            load_quants<4>(panel, 128 + 32 * half + 16 * side, pairs);
            UNROLLED for (int k = 0; k < 2; k++) { // And k + 2, in the high nibbles.
                prefetch_next<BYTES, 8>(panel, 2 * quarter + k);
                Bits low[4], high[4];
                load_quants<4>(panel, 64 * half + 32 * k + 16 * side, low);
                UNROLLED for (int i = 0; i < 4; i++) {
                    high[i] = high_nibbles(low[i]) | (pairs[i] >> 2 * k & 0x30303030);
                    low[i] = low_nibbles(low[i]) | (pairs[i] << (4 - 2 * k) & 0x30303030);
                }
                int j = 8 * half + 2 * k + side;
                Bits low_scale = factor_from(scales[j / 4], j % 4);
                Bits high_scale = factor_from(scales[j / 4 + 1], j % 4);
                ROLLED for (int c = 0; c < panel.columns(); c++) {
                    Bits sum = scaled(sub_block(panel, low, x[c], j), low_scale);
                    sum += scaled(sub_block(panel, high, x[c], j + 4), high_scale);
                    sums[c] = j ? sums[c] + sum : sum;
                }
            }
        }
        Floats d = panel.f16(208);
        ROLLED for (int c = 0; c < panel.columns(); c++) {
            out[c] += to_floats(sums[c]) * (d * x[c].scale);
        }
    }
};
