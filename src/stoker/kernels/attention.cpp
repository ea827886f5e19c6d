// FLASH_ATTN_EXT: how the work is divided, and how the KV cache is walked.
//
// The cache holds each token's heads side by side. A task is a block of queries in a block of KV
// heads, and reads its part of each tile once for all their rows. When decoding, one task has every
// head, so memory is read in address order. If that leaves too few tasks for the threads, each is
// split into parts that take turns at the tiles, and the parts' results are merged at the end.
#include "attention.h"

namespace {

// Their queries and outputs take 270 KiB at a head size of 128, and so stay in the L2 cache.
constexpr int TASK_ROWS = 256;
// With this many tasks a thread, uneven ones matter little.
constexpr int TASKS_A_THREAD = 4;
// Fewer would cost more to merge than they save.
constexpr int TILES_A_PART = 4;
// The tokens that are read side by side when decoding, and the distance of the prefetches. Tokens
// are often 4 KiB apart, and the L1 cache holds eight such lines.
constexpr int STRIDE = 8;

// Up to here attention takes little time, so every row adds up its sums in one order, whatever the
// batch, the threads and its cells' place. A short request then has the same reply when it is
// repeated or drafted, as it has with ggml's kernel.
constexpr int SHORT_CACHE = 512;

constexpr Half HIDDEN = 0xFC00; // Minus infinity.

struct Operands {
    const Tensor &result;
    const Tensor &queries = *result.src[0], &keys = *result.src[1], &values = *result.src[2];
    const Tensor *mask = result.src[3], *sinks = result.src[4];
    const Tensor *row_lists = result.src[5]; // Each stream's tokens in a shared cache; -1 pads.
    const float scale = result.op_params[0], alibi = result.op_params[1];
    const float soft_cap = result.op_params[2];
    const int key_blocks = keys.ne[0] / BLOCK, value_blocks = values.ne[0] / BLOCK;
    const int query_count = queries.ne[1], kv_heads = keys.ne[2], streams = queries.ne[3];
    const int group = queries.ne[2] / max(kv_heads, 1); // The query heads of a KV head.
    const int tokens = row_lists ? row_lists->ne[0] : keys.ne[1], tiles = ceil_div(tokens, TILE);
    const bool is_short = tokens <= SHORT_CACHE;
    const size_t row_bytes = sizeof(Row) + (key_blocks + value_blocks) * sizeof(F32Block);
    const size_t task_bytes = min(query_count * kv_heads * group, TASK_ROWS) * row_bytes;
};

struct Task {
    int stream, first_query, queries, first_head, heads;
};

// How a node is cut into tasks, and each of those into parts.
struct Division {
    int queries, heads; // In a task.
    int query_blocks, head_blocks, tasks, parts = 1;

    Division(const Operands &op, int threads) {
        query_blocks = ceil_div(op.query_count, TASK_ROWS / op.group);
        queries = ceil_div(op.query_count, query_blocks);
        // Heads stay together unless the tiles are too few to go round.
        int blocks = op.streams * query_blocks;
        int most_parts = op.is_short ? 1 : op.tiles / TILES_A_PART;
        int wanted = min<int>(ceil_div(threads, int64_t{blocks} * most_parts), op.kv_heads);
        heads = min(op.kv_heads / wanted, TASK_ROWS / (queries * op.group));
        head_blocks = ceil_div(op.kv_heads, heads);
        heads = ceil_div(op.kv_heads, head_blocks);
        tasks = blocks * head_blocks;
        // The fewest parts that keep the threads busy. A causal mask makes blocks of queries
        // uneven, so those need two turns of each thread.
        auto busy = [&](int n) { return 1.f * tasks * n / threads / ceil_div(tasks * n, threads); };
        most_parts = min(most_parts, TASKS_A_THREAD * threads / tasks);
        if (query_blocks > 1) parts = max(min<int>(ceil_div(2 * threads, tasks), most_parts), 1);
        for (int n = parts + 1; n <= most_parts && busy(parts) < 0.99f; n++)
            if (busy(n) > busy(parts)) parts = n;
    }

    // Under a causal mask the last queries take longest, so they come first.
    Task task(const Operands &op, int n) const {
        int head = n % head_blocks * heads, stream = n / head_blocks % op.streams;
        int query = (query_blocks - 1 - n / head_blocks / op.streams) * queries;
        int query_count = min(queries, op.query_count - query);
        return {stream, query, query_count, head, min(heads, op.kv_heads - head)};
    }
};

// Rows in the work buffer. A task's lie by KV head, then query, then head within the group.
struct Rows {
    char *memory;
    size_t stride;

    Row &operator[](int i) const { return *reinterpret_cast<Row *>(memory + i * stride); }
};

// Calls visit(index in Rows, query, head).
void for_each_row(const Operands &op, const Task &task, auto visit) {
    int index = 0;
    for (int head = task.first_head; head < task.first_head + task.heads; head++)
        for (int query = task.first_query; query < task.first_query + task.queries; query++)
            for (int g = 0; g < op.group; g++) visit(index++, query, head * op.group + g);
}

// One tile as a task's queries see it.
struct Tile {
    int viewers;
    struct {
        int query;
        const Half *mask;
    } viewer[TASK_ROWS];
    // The task's first head in this tile's tokens, and then in the next one's.
    const char *keys[2 * TILE], *values[2 * TILE];
    Half padded_masks[TASK_ROWS][TILE];

    void read(const Operands &op, const Task &task, int first) {
        uint32_t seen = 0;
        viewers = 0;
        for (int q = 0; q < task.queries; q++) {
            const Half *mask = mask_of(op, task, q, first);
            uint32_t visible = ~matches(mask, HIDDEN);
            if (visible) viewer[viewers++] = {q, ~matches(mask, 0) ? mask : nullptr};
            seen |= visible;
        }
        const int key_stream = task.stream / (op.streams / op.keys.ne[3]);
        const int value_stream = task.stream / (op.streams / op.values.ne[3]);
        for (int t = 0; seen && t < TILE; t++) {
            // A token that no query sees may hold anything, so one that is seen stands in for it.
            int token = first + (seen >> t & 1 ? t : __builtin_ctz(seen));
            if (op.row_lists) token = max(op.row_lists->row<int32_t>(task.stream)[token], 0);
            keys[t] = op.keys.row(token, task.first_head, key_stream);
            values[t] = op.values.row(token, task.first_head, value_stream);
        }
    }

    void precede(const Tile &next) {
        for (int t = 0; t < TILE; t++)
            keys[TILE + t] = next.keys[t], values[TILE + t] = next.values[t];
    }

    const Half *mask_of(const Operands &op, const Task &task, int q, int first) {
        static constexpr Half NONE[TILE] = {};
        const Half *mask = NONE;
        if (op.mask)
            mask =
                op.mask->row<Half>(task.first_query + q, 0, task.stream % op.mask->ne[3]) + first;
        if (first + TILE <= op.tokens) return mask;
        for (int t = 0; t < TILE; t++)
            padded_masks[q][t] = first + t < op.tokens ? mask[t] : HIDDEN;
        return padded_masks[q];
    }
};

// Calls visit(head), where head(h) gives the task's h-th head of these tokens.
INLINE void with_heads(const Tensor &cache, const char *const *tokens, int ahead, auto visit) {
    size_t stride = cache.nb[2];
    if (cache.type == Type::f16)
        visit([=](int h) { return Cached<F16Block>{tokens, h * stride, ahead}; });
    else visit([=](int h) { return Cached<Q8_0Block>{tokens, h * stride, ahead}; });
}

// Each run of rows widens the cache's numbers again, and a copy as f32 costs about as much as
// widening f16 twice, or q8_0 once.
bool is_worth_packing(const Tensor &cache, int rows) {
    return rows > (cache.type == Type::f16 ? 2 : 1) * ROWS_AT_ONCE;
}

// With many rows, arithmetic sets the pace, and one head is finished before the next. With few,
// memory does, and a few tokens are read across all heads before the next.
void attend(const Operands &op, const Task &task, Rows rows, const Tile &tile) {
    const int count = tile.viewers * op.group, heads = task.heads;
    Active active[TASK_ROWS];
    F32Block copy[TILE * MAX_HEAD_SIZE / BLOCK];
    for (int h = 0, n = 0; h < heads; h++)
        for (int v = 0; v < tile.viewers; v++)
            for (int g = 0; g < op.group; g++, n++) {
                active[n].row = &rows[(h * task.queries + tile.viewer[v].query) * op.group + g];
                active[n].query = active[n].row->output() + op.value_blocks;
                active[n].mask = tile.viewer[v].mask;
            }

    if (int blocks = op.key_blocks; !op.is_short && is_worth_packing(op.keys, count))
        with_heads(op.keys, tile.keys, TILE, [&](auto head) {
            for (int h = 0; h < heads; h++)
                score_transposed(active + h * count, count, pack(head(h), blocks, copy));
        });
    else
        with_heads(op.keys, tile.keys, STRIDE, [&](auto head) {
            for (int t = 0; t < TILE; t += 4)
                for (int h = 0; h < heads; h++)
                    score_directly(active + h * count, count, head(h), blocks, t);
        });

    for (int n = 0; n < count * heads; n++)
        weigh(active[n], op.soft_cap, op.value_blocks, op.is_short);

    if (int blocks = op.value_blocks; is_worth_packing(op.values, count))
        with_heads(op.values, tile.values, TILE, [&](auto head) {
            for (int h = 0; h < heads; h++)
                add_values(active + h * count, count, pack(head(h), blocks, copy), blocks, 0, TILE);
        });
    else
        with_heads(op.values, tile.values, STRIDE, [&](auto head) {
            for (int t = 0; t < TILE; t += STRIDE)
                for (int h = 0; h < heads; h++)
                    add_values(active + h * count, count, head(h), blocks, t, t + STRIDE);
        });
}

void run_part(const Operands &op, const Task &task, int part, int parts, Rows rows) {
    const float scale = op.soft_cap ? op.scale / op.soft_cap : op.scale * LOG2_E;
    for_each_row(op, task, [&](int index, int query, int head) {
        Row &row = rows[index] = {Floats{}, NO_SCORE};
        memset(row.output(), 0, op.value_blocks * sizeof(F32Block));
        const float *from = op.queries.row<float>(query, head, task.stream);
        float *to = row.output()[op.value_blocks].floats();
        for (int d = 0; d < op.key_blocks * BLOCK; d += LANES)
            write(to + d, load(from + d) * scale);
    });
    auto read_next_visible = [&, index = part](Tile &tile) mutable {
        for (tile.viewers = 0; !tile.viewers && index < op.tiles; index += parts)
            tile.read(op, task, index * TILE);
        return tile.viewers > 0;
    };
    Tile tiles[2];
    for (int now = 0, more = read_next_visible(tiles[0]); more; now ^= 1) {
        more = read_next_visible(tiles[now ^ 1]);
        tiles[now].precede(tiles[now ^ more]);
        attend(op, task, rows, tiles[now]);
    }
}

// Merges one row of each part into the result. A sink is one more score, which has no value.
void finish_row(const Operands &op, Rows parts, int count, int stream, int query, int head) {
    float sink = op.sinks ? op.sinks->row<float>(0)[head] * LOG2_E : -__builtin_inff();
    float top = max(__builtin_ceilf(sink), NO_SCORE);
    for (int p = 0; p < count; p++) top = max(top, parts[p].top);
    auto weight = [&](float score) { return power_of_2(splat(score), splat(top)); };
    Floats totals = {};
    for (int p = 0; p < count; p++) totals += weight(parts[p].top) * parts[p].total;
    float total = weight(sink)[0];
    for (int i = 0; i < LANES; i++) total += totals[i];
    float *result = op.result.row<float>(head, query, stream), inverse = total ? 1 / total : 0;
    for (int p = 0; p < count; p++) {
        Floats share = weight(parts[p].top) * inverse;
        const float *output = parts[p].output()->floats();
        for (int d = 0; d < op.value_blocks * BLOCK; d += LANES)
            write(result + d, load(output + d) * share + (p ? load(result + d) : Floats{}));
    }
}

// The work buffer has the rows of each part, or if tasks are whole, of each thread's current one.
struct Attention : Kernel {
    size_t work_bytes(const Tensor &node, int threads) const override {
        return WorkBuffer::OVERHEAD + TASKS_A_THREAD * threads * Operands{node}.task_bytes;
    }

    void run(const Thread &thread, const Tensor &node) const override {
        const Operands op{node};
        const Division division(op, thread.count);
        const WorkBuffer work(thread);
        const int parts = division.parts, total = division.tasks * parts;
        auto rows_at = [&](int slot) {
            return Rows{work.data + slot * op.task_bytes, op.row_bytes};
        };
        auto finish = [&](const Task &task, Rows rows, int index, int query, int head) {
            Rows in_each_part{reinterpret_cast<char *>(&rows[index]), op.task_bytes};
            finish_row(op, in_each_part, parts, task.stream, query, head);
        };
        const bool must_claim = total > thread.count;
        if (must_claim) {
            if (thread.index == 0) *work.claimed = thread.count;
            thread.barrier();
        }
        for (int n = thread.index; n < total; n = must_claim ? work.claim(1) : total) {
            Task task = division.task(op, n / parts);
            Rows rows = rows_at(parts > 1 ? n : thread.index);
            run_part(op, task, n % parts, parts, rows);
            if (parts == 1)
                for_each_row(op, task, [&](auto... row) { finish(task, rows, row...); });
        }
        if (parts == 1) return;
        thread.barrier();
        for (int n = 0, turn = 0; n < division.tasks; n++) {
            Task task = division.task(op, n);
            for_each_row(op, task, [&](auto... row) {
                if (turn++ % thread.count == thread.index) finish(task, rows_at(n * parts), row...);
            });
        }
    }
} kernel;

bool is_supported(const Tensor &cache) {
    bool has_blocks = cache.ne[0] % BLOCK == 0 && cache.ne[0] <= MAX_HEAD_SIZE;
    return has_blocks && (cache.type == Type::f16 || cache.type == Type::q8_0);
}

} // namespace

Kernel *attention_kernel(const Tensor &node) {
    const Operands op{node};
    bool has_plain_mask = !op.mask || (op.mask->type == Type::f16 && op.mask->ne[2] == 1);
    bool has_groups = op.values.ne[2] == op.kv_heads && op.group > 0 && op.group <= TASK_ROWS;
    bool fits = op.queries.has_float_rows() && is_supported(op.keys) && is_supported(op.values);
    return fits && has_groups && has_plain_mask && !op.alibi ? &kernel : nullptr;
}
