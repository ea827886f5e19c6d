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
                    visit(Column{matrix, inputs.row<float>(input, i2, i3),
                                 result.row<float>(i1, i2, i3)});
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

// In the work buffer, each group's activations lie by block and then by column, the order in which
// they are read.
template <class Format> class Multiplication {
    using Activations = typename Format::Activations;

    const Thread &thread;
    const Product product;
    const Grouping grouping{product};
    const WorkBuffer work{thread};
    const int64_t blocks = product.weights.ne[0] / Format::LENGTH, rows = product.weights.ne[1];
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

    template <bool single>
    void multiply(Group group, int64_t first_panel, int64_t end_panel) const {
        const char *matrix = product.matrix(group.matrix);
        const size_t stride = product.weights.nb[1];
        for (int64_t row = first_panel * LANES; row < end_panel * LANES; row += LANES) {
            // A last panel that is not full moves back over rows that are done.
            int done = max<int64_t>(row + LANES - rows, 0);
            const char *first = matrix + (row - done) * stride;
            Panel<single> panel{first, stride, uintptr_t(first) + LANES * stride, group.size};
            const int columns = panel.columns();
            const Activations *x = activations + group.first * blocks;
            Floats out[MAX_COLUMNS];
            for (int c = 0; c < columns; c++) out[c] = Floats{};
            for (int64_t b = 0; b < blocks; b++, x += columns) {
                Format::multiply(panel, x, out);
                panel.block += Format::BYTES, panel.ahead += Format::BYTES * LANES;
            }
            for (int c = 0; c < columns; c++) {
                float *to = outputs[group.first + c] + row;
                Floats sums = out[c];
                if (!done) write(to, sums);
                else
                    for (int r = done; r < LANES; r++) to[r - done] = sums[r];
            }
        }
    }

  public:
    Multiplication(const Thread &thread, const Tensor &node) : thread(thread), product{node} {}

    static size_t work_size(const Product &product) {
        size_t column = product.weights.ne[0] / Format::LENGTH * sizeof(Activations);
        return WorkBuffer::OVERHEAD + product.columns() * (sizeof(float *) + column);
    }

    // A claim is half of a fair share of what is left. Long runs keep the prefetching useful, and
    // the short ones at the end make up for slow or busy cores.
    void run() const {
        const int64_t panels = ceil_div(rows, LANES), tasks = grouping.groups() * panels;
        auto share = [&](int64_t left) { return max<int64_t>(left / (2 * thread.count), 1); };
        int64_t size = share(tasks), task = thread.index * size;
        if (thread.index == 0) *work.claimed = thread.count * size;
        quantise();
        thread.barrier();
        while (task < tasks) {
            for (int64_t end = min(task + size, tasks); task < end;) {
                Group group = grouping.group(task / panels);
                int64_t first = task % panels, last = min(panels, first + end - task);
                if (group.size == 1) multiply<true>(group, first, last);
                else multiply<false>(group, first, last);
                task += last - first;
            }
            size = share(tasks - __atomic_load_n(work.claimed, __ATOMIC_RELAXED));
            task = work.claim(size);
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
    case Type::q4_0:
        return &kernel<Q4_0>;
    case Type::q5_0:
        return &kernel<Q5_0>;
    case Type::q8_0:
        return columns_a_matrix < WIDE_COLUMNS ? &kernel<Q8_0> : (Kernel *)&kernel<WideQ8_0>;
    case Type::q4_k:
        return &kernel<Q4_K>;
    case Type::q5_k:
        return &kernel<Q5_K>;
    case Type::q6_k:
        return &kernel<Q6_K>;
    case Type::mxfp4:
        return &kernel<Mxfp4>;
    default:
        return nullptr;
    }
}

} // namespace

bool has_matmul_kernel(Type weights) { return kernel_of(weights, 1); }

Kernel *matmul_kernel(const Tensor &node) {
    Product product{node};
    bool fits = node.has_float_rows() && product.inputs.has_float_rows() &&
                product.weights.ne[1] >= LANES && product.matrices() > 0 &&
                product.matrices() <= MAX_MATRICES && !read<int32_t>(node.op_params + 1);
    return fits ? kernel_of(product.weights.type, product.columns() / product.matrices()) : nullptr;
}
