/* Keeps memory that a driver gave, and deals it out in blocks, so that a warm step never calls the
 * driver. The same pool serves device, pinned and host memory: it never touches what it manages.
 * Safe on any thread. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "common/base/error.h"

#define GW_POOL_ALIGNMENT 512

/* A queue of work on a device, as its driver names it. NULL is the host, which has no queue. */
typedef void *gw_pool_stream;

typedef struct gw_pool_driver {
    const char *kind; /* for messages: "host", "device", "pinned" */
    void *context;
    void *(*allocate)(void *context, size_t bytes); /* NULL if there is not that much */
    void (*release)(void *context, void *memory, size_t bytes);

    /* Needed only with streams. A mark stands after all that a stream has been given so far; a NULL
     * one says that all of it is done. */
    void *(*mark)(void *context, gw_pool_stream stream);
    bool (*has_passed)(void *context, void *mark, bool wait);
    void (*forget)(void *context, void *mark);
} gw_pool_driver;

/* Pages straight from the kernel, so that trimming really returns them. */
extern const gw_pool_driver gw_host_pool_driver;

typedef struct gw_pool gw_pool;

/* The pool never holds more than `limit_bytes`. */
gw_status gw_pool_create(const gw_pool_driver *driver, uint64_t limit_bytes, gw_pool **pool,
                         gw_error *error);
void gw_pool_destroy(gw_pool *pool); /* returns everything to the driver, in use or not */

/* The smallest free block that `stream` may use at once, or else new memory. Trims before it
 * reports that there is none. */
gw_status gw_pool_allocate(gw_pool *pool, size_t bytes, gw_pool_stream stream, void **memory,
                           gw_error *error);

/* Work already given to `stream` may still use the block: that stream can have it again at once,
 * and others when the work is done. Takes NULL. Fails for a block that is free, or not ours. */
gw_status gw_pool_release(gw_pool *pool, void *memory, gw_pool_stream stream, gw_error *error);

/* Returns to the driver every piece of which nothing is in use, waiting for streams if need be. */
void gw_pool_trim(gw_pool *pool);

typedef struct gw_pool_statistics {
    uint64_t reserved_bytes, in_use_bytes, peak_bytes; /* the peak is of those in use */
    uint64_t driver_allocations;
    double fragmentation; /* the share of free memory that lies outside the largest free block */
} gw_pool_statistics;

gw_pool_statistics gw_pool_measure(gw_pool *pool);
