/* What the parts of the CUDA emulation share. It aims to be harsher than a GPU: whatever CUDA
 * leaves undefined should go wrong here, every time. */
#pragma once

#include <cuda_runtime.h>

#include <mutex>

namespace emulator {

constexpr int GPU_COUNT = 2;
constexpr size_t SHARED_LIMIT_BYTES = size_t{99} << 10; /* the least, from Ampere on */

/* Held throughout every call into the runtime, and so while any queued work runs. */
extern std::mutex lock;
extern thread_local int current_gpu;

/* Says why on stderr. As on a GPU, every later call then fails too. */
void fault(cudaError_t code, const char *why);
cudaError_t sticky_fault();

/* Says why on stderr, for a call that is refused and leaves no harm. */
cudaError_t refuse(cudaError_t code, const char *why);

/* Whether GRADWIRE_EMULATION_FLAW names this one, which a test expects to be noticed. */
bool has_flaw(const char *name);

/* The running thread's next __syncthreads does nothing. */
void skip_next_barrier();

/* From GRADWIRE_EMULATION_SEED. */
uint64_t random_below(uint64_t limit);

/* Work runs only when the host waits for something, and then as late and as oddly as is allowed. */
cudaError_t enqueue(cudaStream_t stream, std::function<void()> work);
void drain(cudaStream_t stream);
void drain_all();

bool is_device_memory(const void *memory, size_t bytes); /* of the current GPU */

/* Device memory faults when it is touched at any other time. Closing checks the guard bytes. */
void open_device_memory();
void close_device_memory();

} // namespace emulator
