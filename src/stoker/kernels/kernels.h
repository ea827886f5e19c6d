// The kernels, as install.cpp offers them to ggml, and what they share.
#pragma once
#include "ggml.h"

constexpr int CACHE_LINE = 64;

struct Kernel : TensorTraits {
    // For the tests. It fills a cache line, so that counting disturbs no other thread.
    static inline struct alignas(CACHE_LINE) {
        uint64_t nodes;
    } computed;

    virtual size_t work_bytes(const Tensor &node, int threads) const = 0;
    virtual void run(const Thread &thread, const Tensor &node) const = 0;

    bool work_size(int threads, const Tensor &node, size_t &bytes) final {
        bytes = work_bytes(node, threads);
        return true;
    }
    bool compute(const Thread &thread, const Tensor &node) final {
        if (thread.index == 0) __atomic_fetch_add(&computed.nodes, 1, __ATOMIC_RELAXED);
        run(thread, node);
        return true;
    }
};

// Each gives null for a node that it leaves to ggml.
Kernel *attention_kernel(const Tensor &node);
Kernel *matmul_kernel(const Tensor &node);

bool has_matmul_kernel(Type weights);

template <class T> constexpr T min(T a, T b) { return a < b ? a : b; }
template <class T> constexpr T max(T a, T b) { return a > b ? a : b; }
constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The work buffer begins with a counter by which the threads claim tasks, on a line of its own.
// Thread 0 resets it before a barrier.
struct WorkBuffer {
    static constexpr size_t OVERHEAD = 2 * CACHE_LINE;
    int64_t *claimed;
    char *data;

    explicit WorkBuffer(const Thread &thread) {
        char *aligned = thread.work + -reinterpret_cast<uintptr_t>(thread.work) % CACHE_LINE;
        claimed = reinterpret_cast<int64_t *>(aligned);
        data = aligned + CACHE_LINE;
    }
    int64_t claim(int64_t tasks) const {
        return __atomic_fetch_add(claimed, tasks, __ATOMIC_RELAXED);
    }
};
