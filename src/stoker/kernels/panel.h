// How quantised weights meet columns of activations.
//
// Weights are read as the file has them, a panel of LANES rows at a time, and transposed in
// registers so that each lane belongs to one row. A vector of quants is then four neighbouring
// weights of every row, and meets four activations that are broadcast. All of a lane's products
// share a scale, so they add up before it is applied.
//
// 32 weights a row are unpacked at once, as their eight vectors are the most that AVX2's registers
// hold. They stay there while the columns pass by, so one loop serves any number of columns.
#pragma once
#include "kernels.h"
#include "simd.h"

// The most columns in one pass. Unpacking takes about as long as one column, so it is then 2% of
// the time, and the activations for rows of 4,096 still fit an L2 cache of 512 KiB.
constexpr int MAX_COLUMNS = 64;

// One block of each of LANES rows. With a single column, as in decoding, the quants are left as
// they are loaded, and their products, which are fewer, are transposed as they are added up.
template <bool single> struct Panel {
    const char *block;
    size_t stride;
    uintptr_t ahead; // Moves through the next panel, in address order, at this one's pace.
    int width;

    INLINE int columns() const { return single ? 1 : width; }

    // 16 bytes of each row, as four words in its lane.
    INLINE void words(int offset, Bits out[4]) const { transpose(block + offset, stride, out); }

    INLINE Floats f16(int offset) const {
        Halves halves;
        UNROLLED for (int r = 0; r < LANES; r++) {
            halves[r] = read<Half>(block + offset + r * stride);
        }
        return to_floats(halves);
    }
};

// Loads `vectors` times 4 bytes of each row for `dot`. Unpacking must keep each byte in its place.
template <int vectors, bool single>
INLINE void load_quants(const Panel<single> &panel, int offset, Bits *out) {
    UNROLLED for (int i = 0; i < vectors; i++) {
        const char *first = panel.block + offset + i / 4 * 16;
        if (single) out[i] = load_rows(first + i % 4 * panel.stride, panel.stride);
        else if (i % 4 == 0) transpose(first, panel.stride, out + i);
    }
}

// Adds the products of quants and activations to each row's lane of `sum`.
template <int vectors, auto add = add_products, class Sum = Dot, bool single>
INLINE Sum dot(const Panel<single> &, const Bits *quants, const int8_t *x, Sum sum = Sum{}) {
    if (single) {
        Sum rows[4] = {};
        UNROLLED for (int i = 0; i < vectors; i++) {
            rows[i % 4] = add(rows[i % 4], quants[i], repeat_16_bytes(x + i / 4 * 16));
        }
        settle(sum += sum_rows(rows));
        return sum;
    }
    Sum chains[2] = {sum}; // With VNNI, each step waits for the one before it in its chain.
    UNROLLED for (int i = 0; i < vectors; i++) {
        chains[i / 4] = add(chains[i / 4], quants[i], broadcast(x + 4 * i));
    }
    return chains[0] + chains[1];
}

// The hardware's prefetchers lose track of so many short rows. A burst of requests would stall, so
// a large block asks in parts.
template <int bytes, int parts = 1> INLINE void prefetch_next(const auto &panel, int part = 0) {
    constexpr int lines = ceil_div(bytes * LANES, CACHE_LINE);
    UNROLLED for (int i = 0; i < ceil_div(lines, parts); i++) {
        int line = lines * part / parts + i;
        if (line < lines * (part + 1) / parts) prefetch(panel.ahead + line * CACHE_LINE);
    }
}
