// The quantised formats of weights, and how each is multiplied by columns of activations.
//
// Weights are read as the file has them, a panel of LANES rows at a time, and transposed in
// registers so that each lane belongs to one row. A vector of quants is then four neighbouring
// weights of every row, and meets four activations that are broadcast. All of a lane's products
// share a scale, so they add up before it is applied, and nothing is ever summed across lanes.
//
// 32 weights a row are unpacked at once, as their eight vectors are the most that AVX2's registers
// hold. They stay there while all the columns pass by, so one loop serves any number of columns.
//
// A format has:
//   LENGTH, BYTES   the weights in a block, and its size
//   Activations     a column's quantised block, with a method quantise(floats)
//   multiply        adds the product of a block of a panel and `columns` such blocks to `out`
#pragma once
#include "kernels.h"
#include "simd.h"

// The most columns in one pass. Unpacking takes about as long as two columns, so it is then 3% of
// the time, and their activations for rows of 4,096 still fit a 512 KiB L2 cache.
constexpr int MAX_COLUMNS = 64;

// From here on WideQ8_0 is the faster.
constexpr int WIDE_COLUMNS = 4;

// A count of columns that the compiler knows, so that decoding keeps its sums in registers.
struct OneColumn {
    constexpr operator int() const { return 1; }
};

// One block of each of LANES rows.
struct Panel {
    const char *block;
    size_t stride;
    uintptr_t ahead; // Moves through the next panel, in address order, at this one's pace.

    // `vectors` times 4 bytes of each row.
    template <int vectors> INLINE void load(int offset, Bits *out) const {
        UNROLLED for (int i = 0; i < vectors; i += 4) {
            transpose(block + offset + 4 * i, stride, out + i);
        }
    }
    INLINE Bits word(int offset) const {
        Bits words[4];
        load<4>(offset, words);
        return words[0];
    }
    INLINE Floats half(int offset) const {
        Halves halves;
        UNROLLED for (int r = 0; r < LANES; r++) halves[r] =
            read<Half>(block + offset + r * stride);
        return to_floats(halves);
    }
    // The hardware's prefetchers lose track of so many short rows. A burst of requests would stall,
    // so a large block asks in parts.
    template <int bytes, int parts = 1> INLINE void prefetch_part(int part = 0) const {
        constexpr int lines = ceil_div(bytes * LANES, CACHE_LINE);
        UNROLLED for (int i = 0; i < ceil_div(lines, parts); i++) {
            if (int line = lines * part / parts + i; line < lines * (part + 1) / parts)
                prefetch(ahead + line * CACHE_LINE);
        }
    }
};

INLINE Bits low_nibbles(Bits x) { return x & 0x0F0F0F0F; }
INLINE Bits high_nibbles(Bits x) { return x >> 4 & 0x0F0F0F0F; }

template <int vectors> INLINE Dot dot(const Bits *weights, const int8_t *x, Dot sum = Dot{}) {
    Dot chains[2] = {sum}; // With VNNI, each step waits for the one before it in its chain.
    UNROLLED for (int i = 0; i < vectors; i++) {
        chains[i / 4] = dot_add(chains[i / 4], weights[i], broadcast(x + 4 * i));
    }
    return chains[0] + chains[1];
}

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

template <class Layout> struct OffsetFormat : Layout {
    static constexpr int LENGTH = 32;

    struct Activations {
        int8_t quants[32];
        uint32_t correction; // A Dot that begins with it has signed weights, and so fits.
        float scale;

        INLINE void quantise(const float *x) {
            scale = round_block<32>(x, quants);
            correction = offset_correction<32>(Layout::OFFSET, quants);
        }
    };

    static INLINE void multiply(const Panel &panel, const Activations *x, auto columns,
                                Floats *out) {
        panel.prefetch_part<Layout::BYTES>();
        Bits weights[8];
        Floats scale = Layout::unpack(panel, weights);
        ROLLED for (int c = 0; c < columns; c++) {
            Dot sum = dot<8>(weights, x[c].quants, (Dot)broadcast(&x[c].correction));
            out[c] += to_floats(widened(sum)) * (scale * x[c].scale);
        }
    }
};

// 16 bytes hold weights 0 to 15 in their low nibbles, and 16 to 31 in their high ones.
INLINE void unpack_nibbles(const Panel &panel, int offset, Bits weights[8]) {
    panel.load<4>(offset, weights);
    UNROLLED for (int i = 0; i < 4; i++) {
        weights[i + 4] = high_nibbles(weights[i]);
        weights[i] = low_nibbles(weights[i]);
    }
}

// An f16 scale, and nibbles.
struct Q4_0Layout {
    static constexpr int BYTES = 18, OFFSET = 8;

    static INLINE Floats unpack(const Panel &panel, Bits weights[8]) {
        unpack_nibbles(panel, 2, weights);
        return panel.half(0);
    }
};

// An f16 scale, the fifth bits of the 32 weights, and nibbles.
struct Q5_0Layout {
    static constexpr int BYTES = 22, OFFSET = 16;

    static INLINE Floats unpack(const Panel &panel, Bits weights[8]) {
        unpack_nibbles(panel, 6, weights);
        Bits fifth_bits = panel.word(2);
        UNROLLED for (int i = 0; i < 8; i++) {
            Bits bit = Bits{} + (0x08040201u << 4 * (i % 2));
            Bytes is_set = (Bytes)(repeat_byte(fifth_bits, i / 2) & bit) == (Bytes)bit;
            weights[i] |= (Bits)is_set & 0x10101010;
        }
        return panel.half(0);
    }
};

// An 8-bit exponent, and nibbles that are 4-bit floats. Doubled, those are integers within ±12.
struct Mxfp4Layout {
    static constexpr int BYTES = 17, OFFSET = 12;
    static constexpr uint8_t QUANTS[16] = {12, 13, 14, 15, 16, 18, 20, 24,
                                           12, 11, 10, 9,  8,  6,  4,  0};

    static INLINE Floats unpack(const Panel &panel, Bits weights[8]) {
        unpack_nibbles(panel, 1, weights);
        UNROLLED for (int i = 0; i < 8; i++) weights[i] = look_up(QUANTS, weights[i]);
        Ints exponent = (Ints)(panel.word(0) & 0xFF);
        return (Floats)(((exponent - 1) & (exponent > 0)) << 23); // Under 2^-126 counts as zero.
    }
};

using Q4_0 = OffsetFormat<Q4_0Layout>;
using Q5_0 = OffsetFormat<Q5_0Layout>;
using Mxfp4 = OffsetFormat<Mxfp4Layout>;

// ---- Q8_0: an f16 scale and 32 signed bytes

#ifdef __AVX512VNNI__

struct Q8_0Layout {
    static constexpr int BYTES = 34, OFFSET = 128;

    static INLINE Floats unpack(const Panel &panel, Bits weights[8]) {
        panel.load<8>(2, weights);
        UNROLLED for (int i = 0; i < 8; i++) weights[i] ^= 0x80808080;
        return panel.half(0);
    }
};

using Q8_0 = OffsetFormat<Q8_0Layout>;
using WideQ8_0 = Q8_0;

#else // Such weights are too large for a Dot of 16-bit halves.

// For a few columns: nothing to unpack, but two multiplications for each vector.
struct Q8_0 {
    static constexpr int LENGTH = 32, BYTES = 34;

    struct Activations {
        int8_t quants[32];
        float scale;

        INLINE void quantise(const float *x) { scale = round_block<32>(x, quants); }
    };

    static INLINE void multiply(const Panel &panel, const Activations *x, auto columns,
                                Floats *out) {
        panel.prefetch_part<BYTES>();
        Bits weights[8];
        panel.load<8>(2, weights);
        Floats scale = panel.half(0);
        ROLLED for (int c = 0; c < columns; c++) {
            Bits sum = {};
            UNROLLED for (int i = 0; i < 8; i++) {
                sum += multiply_signed(weights[i], broadcast(x[c].quants + 4 * i));
            }
            out[c] += to_floats(sum) * (scale * x[c].scale);
        }
    }
};

// For more columns: half of the multiplications become additions, which have more ports, by
// Winograd's identity  w0 x0 + w1 x1 = (w0 + x1)(w1 + x0) - w0 w1 - x0 x1.  The last two terms are
// computed once for a row and once for a column. The sums need 16 bits.
struct WideQ8_0 {
    static constexpr int LENGTH = 32, BYTES = 34;

    struct Activations {
        int16_t odd[16], even[16];
        uint32_t correction;
        float scale;

        INLINE void quantise(const float *x) {
            int8_t quants[32];
            scale = round_block<32>(x, quants);
            Bits packed = read<Bits>(quants), products;
            write(even, even_bytes(packed)), write(odd, odd_bytes(packed));
            products = multiply_pairs(even_bytes(packed), odd_bytes(packed));
            correction = 0;
            for (int i = 0; i < LANES; i++) correction -= products[i];
        }
    };

    static INLINE Bits odd_bytes(Bits x) { return (Bits)((SignedShorts)x >> 8); }
    static INLINE Bits even_bytes(Bits x) { return odd_bytes((Bits)((Shorts)x << 8)); }

    // 16 weights of each row.
    struct HalfBlock {
        Bits even[4], odd[4];

        INLINE HalfBlock(const Panel &panel, int half, Bits &correction) {
            panel.load<4>(2 + 16 * half, odd);
            UNROLLED for (int i = 0; i < 4; i++) {
                even[i] = even_bytes(odd[i]), odd[i] = odd_bytes(odd[i]);
                correction -= multiply_pairs(even[i], odd[i]);
            }
        }
        INLINE Bits times(const Activations &x, int half) const {
            Bits sum = {};
            UNROLLED for (int i = 0; i < 4; i++) {
                Shorts a = (Shorts)even[i] + (Shorts)broadcast(x.odd + 8 * half + 2 * i);
                Shorts b = (Shorts)odd[i] + (Shorts)broadcast(x.even + 8 * half + 2 * i);
                sum += multiply_pairs((Bits)a, (Bits)b);
            }
            return sum;
        }
    };

    static INLINE void multiply(const Panel &panel, const Activations *x, auto columns,
                                Floats *out) {
        panel.prefetch_part<BYTES>();
        Bits sums[MAX_COLUMNS], correction = {};
        HalfBlock first(panel, 0, correction);
        ROLLED for (int c = 0; c < columns; c++) {
            sums[c] = first.times(x[c], 0) + broadcast(&x[c].correction);
        }
        HalfBlock second(panel, 1, correction);
        Floats scale = panel.half(0);
        ROLLED for (int c = 0; c < columns; c++) {
            out[c] +=
                to_floats(second.times(x[c], 1) + sums[c] + correction) * (scale * x[c].scale);
        }
    }
};

#endif

// ---- Blocks of 256, whose sub-blocks have small integer scales

// Q4_K and Q5_K. A weight is d * scale * quant - dmin * min, in eight sub-blocks of 32. A block has
// d and dmin in f16; 12 bytes of 6-bit scales and mins; for Q5_K 32 bytes in which bit j belongs to
// sub-block j; and four runs of 32 bytes, each with one sub-block in its low nibbles and the next
// in its high ones.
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
    static INLINE Bits sub_block(const Bits weights[8], const int8_t *x, Bits scale) {
        if (bits == 4 || DOT_BITS == 32) return scaled(dot<8>(weights, x), scale);
        return scaled(dot<4>(weights, x), scale) + scaled(dot<4>(weights + 4, x + 16), scale);
    }

    static INLINE void multiply(const Panel &panel, const Activations *x, auto columns,
                                Floats *out) {
        Bits head[4], fifth_bits[8], sums[MAX_COLUMNS];
        panel.load<4>(0, head);
        if (bits == 5) panel.load<8>(16, fifth_bits);
        // The first four of each are the low 6 bits of a word; the others take its top 2.
        Bits scales[2] = {head[1] & 0x3F3F3F3F, low_nibbles(head[3]) | (head[1] >> 2 & 0x30303030)};
        Bits mins[2] = {head[2] & 0x3F3F3F3F, high_nibbles(head[3]) | (head[2] >> 2 & 0x30303030)};
        UNROLLED for (int run = 0; run < 4; run++) {
            Bits packed[8];
            panel.load<8>(NIBBLES + 32 * run, packed);
            UNROLLED for (int j = 2 * run; j < 2 * run + 2; j++) {
                panel.prefetch_part<BYTES, 8>(j);
                Bits weights[8], scale = factor_from(scales[j / 4], j % 4);
                UNROLLED for (int i = 0; i < 8; i++) {
                    weights[i] = j % 2 ? high_nibbles(packed[i]) : low_nibbles(packed[i]);
                    if (bits == 5) weights[i] |= fifth_bits[i] >> j << 4 & 0x10101010;
                }
                ROLLED for (int c = 0; c < columns; c++) {
                    sums[c] =
                        (j ? sums[c] : Bits{}) + sub_block(weights, x[c].quants + 32 * j, scale);
                }
            }
        }
        Bits pairs[4];
        UNROLLED for (int i = 0; i < 4; i++) pairs[i] = mins[i / 2] >> 8 * (i % 2) & 0x00FF00FF;
        Floats d = to_floats(__builtin_convertvector(head[0], Halves));
        Floats dmin = to_floats(__builtin_convertvector(head[0] >> 16, Halves));
        ROLLED for (int c = 0; c < columns; c++) {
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

    static INLINE Bits sub_block(const Bits weights[4], const Activations &x, int j, Bits scale) {
        return scaled(dot<4>(weights, x.quants + 16 * j, (Dot)broadcast(x.corrections + j)), scale);
    }

    static INLINE void multiply(const Panel &panel, const Activations *x, auto columns,
                                Floats *out) {
        Bits scales[4], sums[MAX_COLUMNS];
        panel.load<4>(192, scales);
        UNROLLED for (int quarter = 0; quarter < 4; quarter++) {
            int half = quarter / 2, side = quarter % 2; // i is 16 * side to 16 * side + 15.
            Bits pairs[4];
            panel.load<4>(128 + 32 * half + 16 * side, pairs);
            UNROLLED for (int k = 0; k < 2; k++) { // And k + 2, in the high nibbles.
                panel.prefetch_part<BYTES, 8>(2 * quarter + k);
                Bits low[4], high[4];
                panel.load<4>(64 * half + 32 * k + 16 * side, low);
                UNROLLED for (int i = 0; i < 4; i++) {
                    high[i] = high_nibbles(low[i]) | (pairs[i] >> 2 * k & 0x30303030);
                    low[i] = low_nibbles(low[i]) | (pairs[i] << (4 - 2 * k) & 0x30303030);
                }
                int j = 8 * half + 2 * k + side;
                Bits low_scale = factor_from(scales[j / 4], j % 4);
                Bits high_scale = factor_from(scales[j / 4 + 1], j % 4);
                ROLLED for (int c = 0; c < columns; c++) {
                    sums[c] = (j ? sums[c] : Bits{}) + sub_block(low, x[c], j, low_scale) +
                              sub_block(high, x[c], j + 4, high_scale);
                }
            }
        }
        Floats d = panel.half(208);
        ROLLED for (int c = 0; c < columns; c++) out[c] += to_floats(sums[c]) * (d * x[c].scale);
    }
};
