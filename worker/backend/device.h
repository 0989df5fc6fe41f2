/* A device to compute on: the one table of operations that every backend fills in.
 *
 * One thread drives a device. Operations are queued in order and may run later. They return
 * nothing: a fault is remembered, and reported by the next wait. For one build on one kind of
 * device, every operation gives the same bits each time, whatever the number of threads. */
#pragma once

#include "common/codec/staging.h"
#include "worker/backend/operations.h"
#include "worker/backend/pool.h"

/* Of activations, and of the weights that matrix products read. The numbers are the job file's. */
typedef enum gw_precision {
    GW_FP32,
    GW_BF16
} gw_precision;

/* Places in the queue that the host can wait for, numbered by whoever drives the device. */
#define GW_FENCE_COUNT 4

typedef struct gw_device gw_device;

typedef struct gw_device_table {
    void (*destroy)(gw_device *device);
    uint64_t (*free_bytes)(gw_device *device); /* beyond what the pool holds */

    /* The host's side of a copy must stay as it is until a later fence has been waited for. Only
     * with pinned memory is a copy sure not to make the host wait. */
    void (*upload)(gw_device *device, void *to, const void *from, size_t bytes);
    void (*download)(gw_device *device, void *to, const void *from, size_t bytes);
    void (*clear)(gw_device *device, void *memory, size_t bytes);
    void (*set_fence)(gw_device *device, unsigned fence);
    gw_status (*await_fence)(gw_device *device, unsigned fence, gw_error *error);

    void (*matmul)(gw_device *device, const gw_matmul *product);
    void (*embed)(gw_device *device, const gw_embedding *embedding);
    void (*embed_backward)(gw_device *device, const gw_embedding *gradients);
    void (*drop)(gw_device *device, const gw_drop *drop);
    void (*norm)(gw_device *device, const gw_norm *norm);
    void (*norm_backward)(gw_device *device, const gw_norm *norm,
                          const gw_norm_gradients *gradients);
    void (*gelu)(gw_device *device, const gw_gelu *gelu);
    /* Turns d_out into d_in where it lies. It adds to `d_bias`, as attention does unless that is
     * NULL. */
    void (*gelu_backward)(gw_device *device, const gw_gelu *gelu, void *d_out, float *d_bias);
    void (*swiglu)(gw_device *device, const gw_swiglu *swiglu);
    /* Turns `in` into d_in where it lies. */
    void (*swiglu_backward)(gw_device *device, const gw_swiglu *swiglu, const void *d_out);
    void (*norm_heads)(gw_device *device, const gw_attention *attention, const gw_head_norm *norm);
    /* Adds to both `d_gains`. */
    void (*norm_heads_backward)(gw_device *device, const gw_attention *attention,
                                const gw_head_norm *norm, float *const *d_gains);
    void (*rotate)(gw_device *device, const gw_attention *attention, const gw_rotation *rotation);
    void (*attention)(gw_device *device, const gw_attention *attention);
    void (*attention_backward)(gw_device *device, const gw_attention *attention, const void *d_out,
                               void *d_qkv, float *d_bias);
    /* What those two take from the pool while they run; no other scratch comes near it. */
    size_t (*attention_bytes)(gw_device *device, const gw_attention *attention);
    /* For one sequence, whose rows follow those that the cache knows, and are written to it. */
    void (*cached_attention)(gw_device *device, const gw_attention *attention,
                             const gw_kv_cache *cache);
    void (*cross_entropy)(gw_device *device, const gw_cross_entropy *loss);

    void (*route)(gw_device *device, const gw_routing *routing);
    void (*route_backward)(gw_device *device, const gw_routing *routing,
                           const gw_routing_gradients *gradients);
    /* Adds every chance times its expert's load to `sum`. */
    void (*balance_loss)(gw_device *device, const gw_routing *routing, const float *loads,
                         double *sum);
    /* Fills the places from their rows, and padding with 0. Unless `d_weights` is NULL, each choice
     * first gets the dot product of its row and what its place held: combine's backward pass. */
    void (*dispatch)(gw_device *device, const gw_mixture *mixture, float *d_weights);
    /* Makes each row the sum of its places, or adds that to it. */
    void (*combine)(gw_device *device, const gw_mixture *mixture, bool accumulate);

    /* These five give the same bits on every backend. The counts of the first two are as in
     * gw_adamw. */
    void (*square_sum)(gw_device *device, const float *values, size_t count, double *sum);
    void (*adamw)(gw_device *device, const gw_adamw *step);
    void (*round_to_bf16)(gw_device *device, const float *values, size_t count, uint16_t *out);
    void (*blend)(gw_device *device, const gw_blend *blend);
    /* All of it is fp32, and `c` is replaced. Each sum starts at 0, and adds the rounded products
     * in their order. That is several times slower than `matmul`. */
    void (*ordered_matmul)(gw_device *device, const gw_matmul *product);

    /* Adds `count` 32-bit words to `sum` as fingerprint.h says, numbering them from `first_index`.
     * They begin at a multiple of 16 bytes. */
    void (*fingerprint)(gw_device *device, const void *words, size_t count, size_t first_index,
                        uint64_t *sum);
} gw_device_table;

struct gw_device {
    const gw_device_table *table;
    char kind[64];          /* devices of one kind compute the same bits: "cpu/avx512" */
    gw_precision precision; /* may be changed between jobs */
    gw_pool *memory;
    gw_pool *pinned_memory;
    gw_pool_stream stream; /* of the operations */
    gw_staging *staging;   /* for gradients in `memory` */
    gw_error fault;        /* the first since the last wait */
};

void gw_device_destroy(gw_device *device);

static inline size_t gw_activation_bytes(const gw_device *device) {
    return device->precision == GW_BF16 ? 2 : 4;
}

/* Waits for all that has been queued, using the last fence. */
gw_status gw_device_finish(gw_device *device, gw_error *error);

/* Fails if the device will never work again, as a GPU does not after most faults. */
gw_status gw_device_check(gw_device *device, gw_error *error);

/* For backends: keeps the first fault, and hands it over to a wait. */
void gw_device_note_fault(gw_device *device, const gw_error *fault);
gw_status gw_device_take_fault(gw_device *device, gw_error *error);

/* Memory for the queued operations. A failure is the device's fault, and gives NULL. */
void *gw_device_allocate(gw_device *device, size_t bytes);
void gw_device_release(gw_device *device, void *memory);

/* Deals out aligned parts of one block. Run the same calls twice: without a block to learn its
 * size, and then with one. */
typedef struct gw_carver {
    uint8_t *block;
    size_t used_bytes;
} gw_carver;

void *gw_carve(gw_carver *carver, size_t count, size_t item_bytes);
