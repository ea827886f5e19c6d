// Products of quantised weights and f32 activations: MUL_MAT, and MUL_MAT_ID, which picks a matrix
// for each column.
//
// The columns are sorted by their matrix and cut into groups of at most MAX_COLUMNS. The threads
// quantise them, wait for each other, and then claim tasks, each of which is one panel of rows
// times one group. A result does not depend on the thread that computes it, or on their number.
#include "formats.h"

namespace {

constexpr int MAX_MATRICES = 1024;

struct Column {
    int matrix; // Negative for an unused slot, whose result is zero.
    const float *input;
    float *output;
};

// The operands of either operation, as a list of matrices and a list of columns.
struct Product {
    const Tensor &result, &weights = *result.src[0], &inputs = *result.src[1];
    const Tensor *experts = result.src[2];

    int64_t matrices() const { return weights.ne[2] * weights.ne[3]; }
    int64_t columns() const { return result.ne[1] * result.ne[2] * result.ne[3]; }
    const char *matrix(int m) const { return weights.row(0, m % weights.ne[2], m / weights.ne[2]); }

    void for_each_column(auto visit) const {
        for (int i3 = 0; i3 < result.ne[3]; i3++)
            for (int i2 = 0; i2 < result.ne[2]; i2++) {
                int shared = i3 * weights.ne[3] / result.ne[3] * weights.ne[2] +
                             i2 * weights.ne[2] / result.ne[2];
                for (int i1 = 0; i1 < result.ne[1]; i1++) {
                    // A token's experts may all have the same input.
                    int input = i1 < inputs.ne[1] ? i1 : i1 % inputs.ne[1];
                    int matrix =
                        experts ? read<int32_t>(experts->row(i2) + i1 * experts->nb[0]) : shared;
                    visit(Column{matrix < matrices() ? matrix : -1,
                                 inputs.row<float>(input, i2, i3), result.row<float>(i1, i2, i3)});
                }
            }
    }
};

struct Group {
    int matrix, first, size; // `first` counts sorted columns.
};

// The sorted order. Each thread works it out for itself, which is quicker than another barrier.
class Grouping {
    int first_column[MAX_MATRICES + 1], first_group[MAX_MATRICES + 1];

    int columns_of(int m) const { return first_column[m + 1] - first_column[m]; }
    // A matrix's groups are about equal, so that none is left with a few columns.
    int group_size(int m) const {
        return ceil_div(columns_of(m), first_group[m + 1] - first_group[m]);
    }
    Group nth_of(int m, int n) const {
        int size = group_size(m);
        return {m, first_column[m] + n * size, min(size, columns_of(m) - n * size)};
    }

  public:
    const int matrices;

    explicit Grouping(const Product &product) : matrices(product.matrices()) {
        memset(first_column, 0, (matrices + 1) * sizeof(int));
        product.for_each_column([&](Column c) {
            if (c.matrix >= 0) first_column[c.matrix + 1]++;
        });
        first_group[0] = 0;
        for (int m = 0; m < matrices; m++) {
            first_group[m + 1] = first_group[m] + ceil_div(first_column[m + 1], MAX_COLUMNS);
            first_column[m + 1] += first_column[m];
        }
    }
    int groups() const { return first_group[matrices]; }
    Group group(int g) const {
        int m = 0;
        while (first_group[m + 1] <= g) m++;
        return nth_of(m, g - first_group[m]);
    }
    // The group of a matrix's n-th column, and the column's place in it.
    Group locate(int m, int n, int &place) const {
        place = n % group_size(m);
        return nth_of(m, n / group_size(m));
    }
};

// One thread's tasks. It begins with a fraction of a fair share, and each later claim is that
// fraction of a fair share of what is left: long runs read memory in order, and the short ones at
// the end make up for slow or busy cores. A small product is shared out at once, as claims take
// time too.
class Claims {
    static constexpr int64_t LEAST_PRODUCTS = 1 << 18; // A thread's, or about 10 microseconds.

    const WorkBuffer &work;
    const int64_t tasks;
    int64_t next, end, shared_out, divisor;

  public:
    // Every thread must have made its own before any calls `take`.
    Claims(const Thread &thread, const WorkBuffer &work, const Product &product, int64_t tasks)
        : work(work), tasks(tasks) {
        const int64_t threads = thread.count;
        const int fraction = product.experts ? 4 : 2; // Popular experts make tasks uneven.
        int64_t products = product.columns() * product.weights.ne[0] * product.weights.ne[1];
        bool is_small = products < LEAST_PRODUCTS * threads || tasks <= threads;
        shared_out = is_small ? tasks : max(tasks / fraction, threads);
        divisor = fraction * threads;
        next = shared_out * thread.index / threads, end = shared_out * (thread.index + 1) / threads;
        if (thread.index == 0) *work.claimed = shared_out;
    }

    // The result is `tasks` or more once none is left.
    int64_t take() {
        if (next < end) return next++;
        if (shared_out == tasks) return tasks;
        int64_t left = tasks - __atomic_load_n(work.claimed, __ATOMIC_RELAXED);
        if (left <= 0) return tasks;
        int64_t size = ceil_div(left, divisor);
        next = work.claim(size), end = next + size;
        return next++;
    }
};

// In the work buffer, each group's activations lie by block and then by column, the order in which
// they are read.
template <class Format> class Multiplication {
    using Activations = typename Format::Activations;

    const Thread &thread;
    const Product product;
    const Grouping grouping{product};
    const WorkBuffer work{thread};
    const int64_t blocks = product.weights.ne[0] / Format::LENGTH, rows = product.weights.ne[1];
    const int64_t panels = ceil_div(rows, LANES);
    const size_t stride = product.weights.nb[1];
    float **const outputs = reinterpret_cast<float **>(work.data);
    Activations *const activations = reinterpret_cast<Activations *>(outputs + product.columns());

    // Each thread takes a run of columns, or if there are few, a run of one column's blocks.
    void quantise() const {
        int64_t total = product.columns() * blocks, at = 0;
        int64_t begin = total * thread.index / thread.count;
        int64_t end = total * (thread.index + 1) / thread.count;
        int seen[MAX_MATRICES];
        memset(seen, 0, grouping.matrices * sizeof(int));
        product.for_each_column([&](Column column) {
            int64_t from = max<int64_t>(begin - at, 0), to = min(end - at, blocks);
            at += blocks;
            if (column.matrix < 0) {
                if (from == 0 && to > 0) memset(column.output, 0, rows * sizeof(float));
                return;
            }
            int n = seen[column.matrix]++, place;
            if (from >= to) return;
            Group group = grouping.locate(column.matrix, n, place);
            if (from == 0) outputs[group.first + place] = column.output;
            Activations *x = activations + group.first * blocks + place;
            for (int64_t b = from; b < to; b++)
                x[b * group.size].quantise(column.input + b * Format::LENGTH);
        });
    }

    // A last panel that is not full moves back over rows that are done.
    int64_t first_row(int64_t panel) const { return min(panel * LANES, rows - LANES); }

    struct Task {
        int64_t group_index = -1, panel;
        Group group;
        const char *matrix, *weights;
    };

    void move_to(Task &task, int64_t index) const {
        if (index / panels != task.group_index) {
            task.group = grouping.group(task.group_index = index / panels);
            task.matrix = product.matrix(task.group.matrix);
        }
        task.panel = index % panels;
        task.weights = task.matrix + first_row(task.panel) * stride;
    }

    template <bool single> void multiply(const Task &task, const char *next_weights) const {
        Panel<single> panel{task.weights, stride, uintptr_t(next_weights), task.group.size};
        const int columns = panel.columns();
        const Activations *x = activations + task.group.first * blocks;
        Floats out[MAX_COLUMNS];
        for (int c = 0; c < columns; c++) out[c] = Floats{};
        for (int64_t b = 0; b < blocks; b++, x += columns) {
            Format::multiply(panel, x, out);
            panel.block += Format::BYTES, panel.ahead += Format::BYTES * LANES;
        }
        const int64_t row = first_row(task.panel), done = task.panel * LANES - row;
        for (int c = 0; c < columns; c++) {
            float *to = outputs[task.group.first + c] + row;
            Floats sums = out[c];
            if (!done) write(to, sums);
            for (int r = done; done && r < LANES; r++) to[r] = sums[r];
        }
    }

  public:
    Multiplication(const Thread &thread, const Tensor &node) : thread(thread), product{node} {}

    static size_t work_size(const Product &product) {
        size_t column = product.weights.ne[0] / Format::LENGTH * sizeof(Activations);
        return WorkBuffer::OVERHEAD + product.columns() * (sizeof(float *) + column);
    }

    // A thread knows its next task, so that it prefetches no other thread's weights.
    void run() const {
        const int64_t tasks = grouping.groups() * panels;
        Claims claims(thread, work, product, tasks);
        quantise();
        thread.barrier();
        Task next;
        int64_t index = claims.take();
        if (index < tasks) move_to(next, index);
        while (index < tasks) {
            const Task task = next;
            if ((index = claims.take()) < tasks) move_to(next, index);
            if (task.group.size == 1) multiply<true>(task, next.weights);
            else multiply<false>(task, next.weights);
        }
    }
};

template <class Format> struct Matmul : Kernel {
    size_t work_bytes(const Tensor &node, int) const override {
        return Multiplication<Format>::work_size(Product{node});
    }
    void run(const Thread &thread, const Tensor &node) const override {
        Multiplication<Format>(thread, node).run();
    }
};

template <class Format> Matmul<Format> kernel;

Kernel *kernel_of(Type weights, int64_t columns_a_matrix) {
    switch (weights) {
    case Type::q4_0: return &kernel<Q4_0>;
    case Type::q5_0: return &kernel<Q5_0>;
    case Type::q8_0:
        return columns_a_matrix < WIDE_COLUMNS ? &kernel<Q8_0> : (Kernel *)&kernel<WideQ8_0>;
    case Type::q4_k: return &kernel<Q4_K>;
    case Type::q5_k: return &kernel<Q5_K>;
    case Type::q6_k: return &kernel<Q6_K>;
    case Type::mxfp4: return &kernel<Mxfp4>;
    default: return nullptr;
    }
}

} // namespace

bool has_matmul_kernel(Type weights) { return kernel_of(weights, 1); }

Kernel *matmul_kernel(const Tensor &node) {
    Product product{node};
    bool is_hadamard = read<int32_t>(node.op_params + 1); // ggml then ignores the weights.
    bool fits = node.has_float_rows() && product.inputs.has_float_rows() &&
                product.weights.ne[1] >= LANES && product.matrices() > 0 &&
                product.matrices() <= MAX_MATRICES && !is_hadamard;
    return fits ? kernel_of(product.weights.type, product.columns() / product.matrices()) : nullptr;
}
