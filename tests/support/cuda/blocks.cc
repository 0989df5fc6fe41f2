/* Runs a kernel: one block at a time, with a fiber for each of its threads.
 *
 * A warp runs as far as it can before another has a turn, and blocks, warps and lanes go forwards
 * or backwards by the seed. So whatever a barrier does not order really happens out of order. */
#include "emulator.h"

#include <map>

using emulator::SHARED_LIMIT_BYTES;

dim3 threadIdx, blockIdx, blockDim, gridDim;
double2 gw_shared_memory[(SHARED_LIMIT_BYTES + 4096) / sizeof(double2)];

/* Saves the registers that a call must keep, and goes on from another stack. swapcontext would do,
 * but it makes a system call each time, and a test switches a hundred million times. */
extern "C" void switch_fiber(void **save, void *resume);
asm(R"(
    .pushsection .text
    .type switch_fiber, @function
switch_fiber:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    pop %rax
    jmp *%rax
    .popsection
)");

namespace {

using emulator::fault;
using emulator::random_below;

constexpr unsigned WARP = 32, THREAD_LIMIT = 1024, SAVED_REGISTERS = 6;
constexpr size_t STACK_WORDS =
    8192 + 8; /* not a power of two, or all stacks would share cache sets */
constexpr size_t SHARED_GUARD_BYTES = 1024;
constexpr int UNWRITTEN = 0xff;

enum class stop {
    none,
    at_warp_exchange,
    at_barrier,
    at_end
};

struct fiber {
    void *stack_pointer;
    stop stopped;
    bool skips_barrier;
};

alignas(16) void *stacks[THREAD_LIMIT][STACK_WORDS];
fiber fibers[THREAD_LIMIT];
void *scheduler;
const std::function<void()> *running_kernel;
uint64_t brought[WARP], exchanged[WARP];

void stop_fiber(stop where) {
    fibers[threadIdx.x].stopped = where;
    switch_fiber(&fibers[threadIdx.x].stack_pointer, scheduler);
}

void run_fiber() {
    (*running_kernel)();
    stop_fiber(stop::at_end);
}

/* The stack is left as if run_fiber had just been called. */
void reset_fiber(unsigned thread) {
    void **entry = &stacks[thread][STACK_WORDS - 2];
    *entry = reinterpret_cast<void *>(run_fiber);
    fibers[thread] = {entry - SAVED_REGISTERS, stop::none};
}

unsigned in_order(unsigned index, unsigned count, bool backwards) {
    return backwards ? count - 1 - index : index;
}

/* Returns where all its lanes stopped together, or stop::none if they did not. */
stop run_warp(unsigned first, bool backwards) {
    for (;;) {
        for (unsigned lane = 0; lane < WARP; lane++) {
            threadIdx.x = first + in_order(lane, WARP, backwards);
            switch_fiber(&scheduler, fibers[threadIdx.x].stack_pointer);
        }
        stop where = fibers[first].stopped;
        if (std::any_of(fibers + first, fibers + first + WARP,
                        [&](fiber f) { return f.stopped != where; }))
            return stop::none;
        if (where != stop::at_warp_exchange)
            return where;
        std::copy(brought, brought + WARP, exchanged);
    }
}

bool run_block(size_t shared_bytes) {
    auto *shared = reinterpret_cast<unsigned char *>(gw_shared_memory);
    std::memset(shared, UNWRITTEN, shared_bytes + SHARED_GUARD_BYTES);
    for (unsigned thread = 0; thread < blockDim.x; thread++)
        reset_fiber(thread);
    unsigned warps = blockDim.x / WARP;
    for (stop where = stop::at_barrier; where == stop::at_barrier;) {
        bool backwards = random_below(2);
        for (unsigned warp = 0; warp < warps; warp++) {
            stop reached = run_warp(in_order(warp, warps, backwards) * WARP, backwards);
            if (reached == stop::none || (warp > 0 && reached != where)) {
                fault(cudaErrorLaunchFailure, "not every thread came to a barrier or a shuffle");
                return false;
            }
            where = reached;
        }
    }
    bool guarded = std::all_of(shared + shared_bytes, shared + shared_bytes + SHARED_GUARD_BYTES,
                               [](unsigned char byte) { return byte == UNWRITTEN; });
    if (!guarded)
        fault(cudaErrorIllegalAddress, "a block wrote beyond its shared memory");
    return guarded;
}

} // namespace

void emulator::skip_next_barrier() {
    fibers[threadIdx.x].skips_barrier = true;
}

void __syncthreads() {
    if (!std::exchange(fibers[threadIdx.x].skips_barrier, false))
        stop_fiber(stop::at_barrier);
}

const uint64_t *emulated_warp_exchange(unsigned mask, uint64_t word) {
    if (mask != 0xffffffffU)
        fault(cudaErrorLaunchFailure, "shuffles within part of a warp are not emulated");
    brought[threadIdx.x % WARP] = word;
    stop_fiber(stop::at_warp_exchange);
    return exchanged;
}

cudaError_t emulated_find_kernels(const char *file) {
    static const char *const missing = std::getenv("GRADWIRE_EMULATION_NO_KERNELS");
    return missing && std::strstr(basename(file), missing) ? cudaErrorNoKernelImageForDevice
                                                           : cudaSuccess;
}

size_t &emulated_shared_limit(void (*kernel)()) {
    static std::map<void (*)(), size_t> limits;
    std::lock_guard held(emulator::lock);
    return limits.try_emplace(kernel, size_t{48} << 10).first->second;
}

cudaError_t emulated_launch(const cudaLaunchConfig_t &config, size_t shared_limit_bytes,
                            std::function<void()> thread) {
    std::lock_guard held(emulator::lock);
    if (config.gridDim.x < 1 || config.gridDim.x > INT32_MAX || config.gridDim.y < 1 ||
        config.gridDim.y > UINT16_MAX || config.blockDim.x < 1 ||
        config.blockDim.x > THREAD_LIMIT ||
        config.dynamicSmemBytes > std::min(shared_limit_bytes, SHARED_LIMIT_BYTES))
        return emulator::refuse(cudaErrorInvalidConfiguration, "a launch is beyond CUDA's limits");
    if (config.blockDim.x % WARP != 0)
        return emulator::refuse(cudaErrorInvalidConfiguration, "partial warps are not emulated");
    return emulator::enqueue(config.stream, [config, kernel = std::move(thread)] {
        static unsigned launches;
        if (++launches == 500 && emulator::has_flaw("fault"))
            fault(cudaErrorIllegalAddress, "the GPU breaks, as it was told to");
        gridDim = config.gridDim;
        blockDim = config.blockDim;
        running_kernel = &kernel;
        bool backwards = random_below(2), sound = true;
        for (unsigned block = 0; block < gridDim.x * gridDim.y && sound; block++) {
            blockIdx = {in_order(block % gridDim.x, gridDim.x, backwards),
                        in_order(block / gridDim.x, gridDim.y, backwards)};
            sound = run_block(config.dynamicSmemBytes);
        }
    });
}
