// Installs stoker's CPU kernels into a built llama-server, if stoker has named their library.
// stoker.engine.kernels reads the line that it prints.

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

static const char *install(const char *path) {
    void *library = dlopen(path, RTLD_NOW);
    if (!library) return dlerror();
    const char *(*function)(void *) = dlsym(library, "stoker_kernels_install");
    return function ? function(dlopen(NULL, RTLD_NOW)) : dlerror();
}

int __real_main(int argc, char **argv);

// The linker puts this in main's place. A constructor could run before ggml's own.
int __wrap_main(int argc, char **argv) {
    const char *path = getenv("STOKER_KERNEL_LIBRARY");
    if (path && *path) {
        const char *refusal = install(path);
        if (refusal)
            fprintf(stderr, "stoker kernels: stock, because %s\n", refusal);
        else
            fprintf(stderr, "stoker kernels: running %s\n", path);
    }
    return __real_main(argc, argv);
}
