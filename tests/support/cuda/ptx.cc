/* The tensor cores' instructions and asynchronous copies, as the PTX manual defines them. */
#include <vector>

#include "common/base/floats.h"
#include "emulator.h"

extern double2 gw_shared_memory[];

namespace {

constexpr unsigned WARP = 32, THREAD_LIMIT = 1024, COPY_BYTES = 16;

bool is_shared_unit(const void *memory) {
    uintptr_t offset =
        reinterpret_cast<uintptr_t>(memory) - reinterpret_cast<uintptr_t>(gw_shared_memory);
    if (offset < emulator::SHARED_LIMIT_BYTES && offset % COPY_BYTES == 0)
        return true;
    emulator::fault(cudaErrorIllegalAddress,
                    "an address is not of 16 aligned bytes of shared memory");
    return false;
}

struct copy {
    void *to;
    const void *from; /* NULL for zeros */
};

std::vector<copy> pending[THREAD_LIMIT];

/* The first lane that goes on does the whole warp's work, while the others' stacks stand still. */
template <typename Operands, typename Work> void for_warp(Operands own, Work work) {
    const uint64_t *words = emulated_warp_exchange(0xffffffffU, reinterpret_cast<uintptr_t>(&own));
    if (own.is_done)
        return;
    Operands *lanes[WARP];
    std::memcpy(static_cast<void *>(lanes), words, sizeof lanes);
    work(lanes);
    for (Operands *lane : lanes)
        lane->is_done = true;
}

struct loading {
    const uint16_t *row;
    uint32_t *matrices;
    bool is_done;
};

struct product {
    float *c;
    const uint32_t *a;
    uint32_t b[2];
    bool is_done;
};

float value_in(const uint32_t *words, unsigned index) {
    return gw_bf16_to_float(static_cast<uint16_t>(words[index / 2] >> index % 2 * 16));
}

void multiply(product **lanes) {
    static const bool is_mistaken = emulator::has_flaw("fragment");
    float a[16][16], b[16][8], c[16][8] = {};
    for (unsigned lane = 0; lane < WARP; lane++) {
        unsigned group = lane / 4, pair = lane % 4 * 2;
        for (unsigned i = 0; i < 8; i++) {
            unsigned lower = i / 2 % 2, right = i / 4;
            if (is_mistaken)
                std::swap(lower, right);
            a[group + 8 * lower][pair + i % 2 + 8 * right] = value_in(lanes[lane]->a, i);
        }
        for (unsigned i = 0; i < 4; i++)
            b[pair + i % 2 + i / 2 * 8][group] = value_in(lanes[lane]->b, i);
    }
    for (unsigned row = 0; row < 16; row++)
        for (unsigned k = 0; k < 16; k++)
            for (unsigned column = 0; column < 8; column++)
                c[row][column] += a[row][k] * b[k][column];
    for (unsigned lane = 0; lane < WARP; lane++)
        for (unsigned i = 0; i < 4; i++)
            lanes[lane]->c[i] += c[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
}

} // namespace

/* The target is spoilt at once, and written only when the thread waits. */
void copy_async(void *to, const void *from, bool exist) {
    if (reinterpret_cast<uintptr_t>(from) % COPY_BYTES != 0)
        return emulator::fault(cudaErrorIllegalAddress, "an asynchronous copy is misaligned");
    if (!is_shared_unit(to))
        return;
    std::memset(to, 0xff, COPY_BYTES);
    pending[threadIdx.x].push_back({to, exist ? from : nullptr});
}

void await_copies() {
    static const char zeros[COPY_BYTES] = {};
    static const bool is_mistaken = emulator::has_flaw("barrier");
    for (copy each : pending[threadIdx.x])
        std::memcpy(each.to, each.from ? each.from : zeros, COPY_BYTES);
    pending[threadIdx.x].clear();
    if (is_mistaken)
        emulator::skip_next_barrier();
}

/* Lanes 8m to 8m + 7 name the rows of matrix m. A lane gets two neighbours of row lane / 4. */
void emulated_ldmatrix(const void *row, bool transposed, uint32_t *matrices) {
    if (!is_shared_unit(row))
        row = gw_shared_memory;
    for_warp(loading{static_cast<const uint16_t *>(row), matrices}, [&](loading **lanes) {
        for (unsigned lane = 0; lane < WARP; lane++) {
            for (unsigned m = 0; m < 4; m++) {
                auto at = [&](unsigned r, unsigned c) -> uint32_t {
                    return transposed ? lanes[8 * m + c]->row[r] : lanes[8 * m + r]->row[c];
                };
                lanes[lane]->matrices[m] =
                    at(lane / 4, lane % 4 * 2) | at(lane / 4, lane % 4 * 2 + 1) << 16;
            }
        }
    });
}

void emulated_mma(float *c, const uint32_t *a, uint32_t b0, uint32_t b1) {
    for_warp(product{c, a, {b0, b1}}, multiply);
}
