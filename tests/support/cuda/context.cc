/* In place of the backend's context.c: a context is a GPU's entry in this array. */
#include "emulator.h"

static char contexts[emulator::GPU_COUNT];

/* Tests ask for it too. */
extern "C" __attribute__((visibility("default"))) void *gw_cuda_current_context() {
    return &contexts[emulator::current_gpu];
}

extern "C" void gw_cuda_restore_context(void *const *context) {
    emulator::current_gpu = static_cast<int>(static_cast<char *>(*context) - contexts);
}
