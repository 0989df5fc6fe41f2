/* Loads cuBLAS when the trainer first asks for it, so that an exchange needs only the driver.
 * The module's run path, which cmake/install.cmake sets, adds NVIDIA's pip packages and the
 * toolkit to the places where the loader looks. */
#include <dlfcn.h>
#include <pthread.h>

#include "common/base/numbers.h"
#include "common/base/text.h"
#include "worker/backend/cuda/internal.h"

static gw_cublas functions;
static gw_error failure;

/* The functions that we call are the same in all these versions, and each version brings its own
 * runtime. Only the driver must be as new as it is. */
static void *open_library(void) {
    static const int majors[] = {CUDART_VERSION / 1000, 13, 12};
    int driver = 0;
    cudaDriverGetVersion(&driver);
    for (size_t i = 0; i < GW_COUNT(majors); i++) {
        if (driver > 0 && majors[i] > driver / 1000)
            continue;
        char name[32];
        gw_format(name, sizeof name, "libcublas.so.%d", majors[i]);
        void *library = dlopen(name, RTLD_NOW | RTLD_LOCAL);
        if (library)
            return library;
    }
    const char *reason = dlerror();
    gw_error_set(
        &failure, GW_INVALID,
        "the trainer needs cuBLAS: `pip install nvidia-cublas-cu12` beside Gradwire, or name "
        "its directory in LD_LIBRARY_PATH (%s)",
        reason ? reason : "the driver is too old");
    return NULL;
}

static void *find(void *library, const char *name) {
    void *function = dlsym(library, name);
    if (!function)
        gw_error_set(&failure, GW_INVALID, "this machine's cuBLAS is too old: it lacks %s", name);
    return function;
}

/* The header turns some names into others, so a name is expanded before it is quoted. */
#define QUOTED(name) #name
#define FIND(name) (__typeof__(name) *)find(library, QUOTED(name)),

static void load(void) {
    void *library = open_library();
    if (library)
        functions = (gw_cublas){GW_CUBLAS_FUNCTIONS(FIND)};
}

gw_status gw_cuda_load_blas(const gw_cublas **cublas, gw_error *error) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    if (failure.status != GW_OK)
        return gw_fail(error, failure.status, "%s", failure.message);
    *cublas = &functions;
    return GW_OK;
}
