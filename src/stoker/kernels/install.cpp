// Puts the kernels into a running ggml.
//
// Before it computes a node, ggml's CPU back end asks each of its extra buffer types for a kernel.
// The one that repacks weights is always there on x86-64, so the kernels step in front of it. They
// read weights as the file has them, so they also keep it from repacking those.
#include <dlfcn.h>
#include <string.h>

#include "kernels.h"

namespace {

// The embedded engine's, and that of `stoker engine build`.
constexpr const char *CHECKED_VERSIONS[] = {"0.26.0", "1.0.0"};

struct Dispatcher : Extension {
    Extension *repacker = nullptr;
    int attention = 0, matmul = 0, matmul_by_expert = 0; // The versions number them differently.

    bool stores_weights_of(void *device, const Tensor &node) override {
        return !has_matmul_kernel(node.src[0]->type) && repacker->stores_weights_of(device, node);
    }
    TensorTraits *kernel_for(const Tensor &node) override {
        if (TensorTraits *repacked = repacker->kernel_for(node)) return repacked;
        if (node.op == attention) return attention_kernel(node);
        if (node.op == matmul || node.op == matmul_by_expert) return matmul_kernel(node);
        return nullptr;
    }
} dispatcher;

template <class Function> bool find(void *engine, const char *name, Function *&function) {
    function = reinterpret_cast<Function *>(dlsym(engine, name));
    return function;
}

bool is_checked(const char *version) {
    for (const char *checked : CHECKED_VERSIONS)
        if (!strcmp(version, checked)) return true;
    return false;
}

int op_named(const char *(*op_name)(int), const char *name) {
    int op = 0;
    while (strcmp(op_name(op), name)) op++;
    return op;
}

} // namespace

#pragma GCC visibility push(default)

// `engine` is a handle from dlopen, with no model loaded yet. The result is null, or says why the
// stock kernels stay.
extern "C" const char *stoker_kernels_install(void *engine) {
    const char *(*version)(), *(*op_name)(int);
    BufferType *(*repacking)();
    if (!find(engine, "ggml_version", version) || !find(engine, "ggml_op_name", op_name) ||
        !find(engine, "ggml_barrier", Thread::ggml_barrier) ||
        !find(engine, "_Z35ggml_backend_cpu_repack_buffer_typev", repacking))
        return "the engine does not export ggml's functions";
    if (!is_checked(version())) return "the engine has another version of ggml";
    if (dispatcher.repacker) return nullptr;
    dispatcher.attention = op_named(op_name, "FLASH_ATTN_EXT");
    dispatcher.matmul = op_named(op_name, "MUL_MAT");
    dispatcher.matmul_by_expert = op_named(op_name, "MUL_MAT_ID");
    dispatcher.repacker = repacking()->extension;
    repacking()->extension = &dispatcher;
    return nullptr;
}

// How many nodes the kernels have computed.
extern "C" uint64_t stoker_kernels_operations() { return Kernel::computed.nodes; }

#pragma GCC visibility pop
