// The part of ggml's private ABI that the kernels rely on. install.cpp names the versions that
// have it.
#pragma once
#include <stddef.h>
#include <stdint.h>

enum class Type : int32_t {
    f32 = 0,
    f16 = 1,
    q4_0 = 2,
    q5_0 = 6,
    q8_0 = 8,
    q4_k = 12,
    q5_k = 13,
    q6_k = 14,
    mxfp4 = 39,
};

// ggml_tensor, up to its data.
struct Tensor {
    Type type;
    void *buffer;
    int64_t ne[4]; // Elements along each dimension, the innermost first.
    size_t nb[4];  // Strides in bytes.
    int32_t op;
    float op_params[16];
    int32_t flags;
    const Tensor *src[10];
    const Tensor *view_src;
    size_t view_offs;
    char *data;

    template <class T = char> T *row(int64_t i1, int64_t i2 = 0, int64_t i3 = 0) const {
        return reinterpret_cast<T *>(data + i1 * nb[1] + i2 * nb[2] + i3 * nb[3]);
    }
    bool has_float_rows() const { return type == Type::f32 && nb[0] == sizeof(float); }
};

// ggml_compute_params, up to the pool. Every thread computes each node, then waits for the others.
struct Thread {
    int index, count;
    size_t work_size;
    char *work; // Shared by the threads.
    void *pool;

    static inline void (*ggml_barrier)(void *pool);
    void barrier() const { ggml_barrier(pool); }
};

// ggml::cpu::tensor_traits. The order of the virtual functions is ABI. The first two entries are
// the destructor's, which ggml never calls; declaring one would need a C++ runtime.
struct TensorTraits {
    virtual void destroy() {}
    virtual void destroy_and_free() {}
    virtual bool work_size(int threads, const Tensor &node, size_t &bytes) = 0;
    virtual bool compute(const Thread &thread, const Tensor &node) = 0;
};

// ggml::cpu::extra_buffer_type, likewise.
struct Extension {
    virtual void destroy() {}
    virtual void destroy_and_free() {}
    virtual bool stores_weights_of(void *device, const Tensor &node) = 0;
    virtual TensorTraits *kernel_for(const Tensor &node) = 0;
};

// ggml_backend_buffer_type.
struct BufferType {
    void *functions[8];
    void *device;
    Extension *extension;
};
