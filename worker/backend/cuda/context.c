/* A thread's current GPU, through the driver. Going back with cudaSetDevice would take memory on
 * GPU 0 for a thread that had none. */
#include <dlfcn.h>
#include <pthread.h>

#include "worker/backend/cuda/internal.h"

static int (*get_current)(void **context);
static int (*set_current)(void *context);

static void load(void) {
    void *driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL);
    GW_ASSERT(driver); /* it has counted the GPUs */
    get_current = (__typeof__(get_current))dlsym(driver, "cuCtxGetCurrent");
    set_current = (__typeof__(set_current))dlsym(driver, "cuCtxSetCurrent");
}

void *gw_cuda_current_context(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    void *context = NULL;
    get_current(&context);
    return context;
}

void gw_cuda_restore_context(void *const *context) {
    set_current(*context);
}
