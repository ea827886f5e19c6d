// The arithmetic of attention for one tile of the KV cache: scores, a running softmax, and the
// weighted sum of values, all in f32. A row is one query in one head.
#pragma once
#include "kernels.h"
#include "simd.h"

// Numbers are handled in blocks of 32, the size of a q8_0 block and of a cache line of f16. A tile
// has a block of tokens: as f32, its keys or values then fit the L1 cache at the largest head size.
constexpr int BLOCK = 32, VECTORS = BLOCK / LANES, TILE = BLOCK, MAX_HEAD_SIZE = 256;
// Each has a block of sums and a factor in registers, and one is left for the other operand.
constexpr int ROWS_AT_ONCE = REGISTERS == 16 ? 3 : 6;

// Scores are exponents of 2.
constexpr float LOG2_E = 1.44269504f;
constexpr float NO_SCORE = -1e30f;

struct F32Block {
    Floats vectors[VECTORS];

    INLINE Floats operator[](int v) const { return vectors[v]; }
    INLINE const float *floats() const { return reinterpret_cast<const float *>(vectors); }
    INLINE float *floats() { return reinterpret_cast<float *>(vectors); }
};

struct F16Block {
    Half halves[BLOCK];

    INLINE Floats operator[](int v) const { return load(halves + v * LANES); }
};

struct Q8_0Block {
    Half scale;
    int8_t quants[BLOCK];

    INLINE Floats operator[](int v) const {
        return load(quants + v * LANES) * to_floats(Halves{} + scale);
    }
};

// A row's progress. The blocks of its output and then of its scaled query follow it in memory.
struct alignas(CACHE_LINE) Row {
    Floats total; // The lanes add up to the softmax's denominator.
    float top;    // A whole number near the highest score; the sums are relative to it.

    F32Block *output() { return reinterpret_cast<F32Block *>(this + 1); }
};

// A row that sees some of the tile.
struct Active {
    F32Block scores; // And then the weights.
    Row *row;
    const F32Block *query;
    const Half *mask; // Null where it is all zero.
};

// One head of each of a tile's tokens, in the cache. Taking a block prefetches the same one of a
// later token, which the hardware would not: one head's tokens are a page or so apart.
template <class Block> struct Cached {
    const char *const *tokens;
    size_t head;
    int ahead;

    INLINE const Block *block(int t, int b) const {
        prefetch(reinterpret_cast<uintptr_t>(tokens[t + ahead]) + head + b * sizeof(Block));
        return reinterpret_cast<const Block *>(tokens[t] + head) + b;
    }
};

// A matrix of f32.
struct Packed {
    const F32Block *data;
    int blocks; // In each of its rows.

    INLINE const F32Block *block(int i, int b) const { return data + i * blocks + b; }
};

INLINE Packed pack(auto cached, int blocks, F32Block *copy) {
    for (int t = 0; t < TILE; t++)
        for (int b = 0; b < blocks; b++) {
            auto &block = *cached.block(t, b);
            F32Block floats;
            UNROLLED for (int v = 0; v < VECTORS; v++) floats.vectors[v] = block[v];
            copy[t * blocks + b] = floats;
        }
    return {copy, blocks};
}

// 2^(x - top) for a whole `top`, which thus changes nothing but the exponent. It is a least-squares
// fit, right to 2e-7 up to 2^127. Under 2^-60 it gives 0, as subnormal numbers are slow.
INLINE Floats power_of_2(Floats x, Floats top = Floats{}) {
    Floats whole = nearest_whole(x), r = x - whole, exponent = whole - top;
    Floats p = ((0.00132186769f * r + 0.00967170764f) * r + 0.0555089302f) * r + 0.24022238f;
    p = (p * r + 0.693146884f) * r + 1;
    Bits low_bits = (Bits)(exponent + 0x1.8p23f); // The sum has the integer there.
    return (Floats)(((Bits)p + (low_bits << 23)) & ~(Bits)(exponent < -60));
}

INLINE Floats hyperbolic_tangent(Floats x) {
    return 1 - 2 / (power_of_2(min(splat(60), x * (2 * LOG2_E))) + 1);
}

// Calls visit.operator()<n>(first) for runs of n rows, with no single row after longer runs.
template <int n = ROWS_AT_ONCE> INLINE void in_runs(Active *first, int count, auto visit) {
    for (; count >= n && (count != n + 1 || n <= 2); first += n, count -= n)
        visit.template operator()<n>(first);
    if constexpr (n > 1) in_runs<n - 1>(first, count, visit);
}

// Adds factors[r][i] times block b of the matrix's row i to sums[r], for i from `first` to `end`.
template <int rows>
INLINE void multiply_add(F32Block sums[rows], const float *const factors[rows], auto matrix, int b,
                         int first, int end) {
    _Pragma("GCC unroll 2") for (int i = first; i < end; i++) {
        Floats factor[rows];
        UNROLLED for (int r = 0; r < rows; r++) factor[r] = splat(factors[r][i]);
        auto &block = *matrix.block(i, b);
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            Floats x = block[v];
            UNROLLED for (int r = 0; r < rows; r++) settle(sums[r].vectors[v] += factor[r] * x);
        }
    }
}

// For a few rows: the scores of tokens t to t + 3, as dot products with the keys where they lie.
INLINE void score_directly(Active *active, int count, auto keys, int blocks, int t) {
    in_runs(active, count, [&]<int rows>(Active *run) INLINE_LAMBDA {
        Floats dots[rows][4] = {};
        for (int b = 0; b < blocks; b++) {
            decltype(keys.block(t, b)) key[4];
            UNROLLED for (int i = 0; i < 4; i++) key[i] = keys.block(t + i, b);
            UNROLLED for (int v = 0; v < VECTORS; v++) {
                Floats query[rows];
                UNROLLED for (int r = 0; r < rows; r++) query[r] = run[r].query[b][v];
                UNROLLED for (int i = 0; i < 4; i++) {
                    Floats x = (*key[i])[v];
                    UNROLLED for (int r = 0; r < rows; r++) settle(dots[r][i] += query[r] * x);
                }
            }
        }
        UNROLLED for (int r = 0; r < rows; r++) write(run[r].scores.floats() + t, sums(dots[r]));
    });
}

// For many rows: with a block of tokens for each dimension of the keys, no sum crosses lanes.
INLINE void score_transposed(Active *active, int count, Packed keys) {
    const int size = BLOCK * keys.blocks;
    F32Block transposed[MAX_HEAD_SIZE];
    for (int v = 0; v < VECTORS; v++)
        for (int d = 0; d < size; d += 4) {
            Bits columns[4];
            const float *first = keys.block(v * LANES, 0)->floats() + d;
            transpose(reinterpret_cast<const char *>(first), size * sizeof(float), columns);
            UNROLLED for (int i = 0; i < 4; i++) transposed[d + i].vectors[v] = (Floats)columns[i];
        }
    in_runs(active, count, [&]<int rows>(Active *run) INLINE_LAMBDA {
        F32Block dots[rows] = {};
        const float *queries[rows];
        UNROLLED for (int r = 0; r < rows; r++) queries[r] = run[r].query->floats();
        multiply_add<rows>(dots, queries, Packed{transposed, 1}, 0, 0, size);
        UNROLLED for (int r = 0; r < rows; r++) run[r].scores = dots[r];
    });
}

// Turns a row's scores into weights. With a soft cap they come divided by it, as exponents of e.
INLINE void weigh(Active &active, float soft_cap, int value_blocks, bool adds_in_order) {
    Row &row = *active.row;
    Floats scores[VECTORS], highest = splat(NO_SCORE);
    UNROLLED for (int v = 0; v < VECTORS; v++) {
        scores[v] = active.scores[v];
        if (soft_cap) scores[v] = hyperbolic_tangent(scores[v]) * (soft_cap * LOG2_E);
        if (active.mask) scores[v] += load(active.mask + v * LANES) * LOG2_E;
        highest = max(highest, scores[v]);
    }
    if (any_greater(highest, splat(row.top))) { // Rare after the first tiles.
        float top = __builtin_ceilf(greatest(highest));
        Floats shrink = power_of_2(splat(row.top), splat(top));
        row.top = top, row.total *= shrink;
        for (int b = 0; b < value_blocks; b++)
            for (Floats &output : row.output()[b].vectors) output *= shrink;
    }
    Floats total = row.total, top = splat(row.top);
    UNROLLED for (int v = 0; v < VECTORS; v++) {
        total += active.scores.vectors[v] = power_of_2(scores[v], top);
    }
    if (adds_in_order) {
        float sum = row.total[0];
        for (int t = 0; t < TILE; t++) sum += active.scores.floats()[t];
        total = Floats{sum};
    }
    row.total = total;
}

// Adds the weighted values of tokens `first` to `end` to the outputs.
INLINE void add_values(Active *active, int count, auto values, int blocks, int first, int end) {
    for (int b = 0; b < blocks; b++)
        in_runs(active, count, [&]<int rows>(Active *run) INLINE_LAMBDA {
            F32Block outputs[rows];
            const float *weights[rows];
            UNROLLED for (int r = 0; r < rows; r++) {
                weights[r] = run[r].scores.floats(), outputs[r] = run[r].row->output()[b];
            }
            multiply_add<rows>(outputs, weights, values, b, first, end);
            UNROLLED for (int r = 0; r < rows; r++) run[r].row->output()[b] = outputs[r];
        });
}
