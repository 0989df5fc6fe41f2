/* Memory that the two ends of one stream share. It is a sealed memfd, which the server creates and
 * the client opens through /proc, so it has no name and needs no room in /dev/shm.
 *
 * Each direction has its own cells. The sender claims a run of them, and the receiver frees it,
 * with flags that lie in the region too. Each end's gw_region belongs to its loop's thread. */
#pragma once

#include <stdbool.h>

#include "common/base/error.h"
#include "common/base/numbers.h"
#include "common/base/reader.h"

#define GW_REGION_CELL_BYTES (32 * GW_KIB)
#define GW_REGION_CELLS 512 /* in each direction */

typedef struct gw_region gw_region;

/* What another process needs to open a region. */
typedef struct gw_region_offer {
    uint32_t process, descriptor;
    uint8_t token[16];
} gw_region_offer;

/* Where a payload lies among its sender's cells. */
typedef struct gw_region_span {
    uint32_t first_cell, bytes;
} gw_region_span;

gw_status gw_region_create(gw_region **region, gw_region_offer *offer, gw_error *error);

/* Fails unless the offer names a region of this process's user that holds the offer's token. */
gw_status gw_region_open(const gw_region_offer *offer, gw_region **region, gw_error *error);

/* A region is unmapped when its last holder lets go. Its creator or opener is the first holder. */
gw_region *gw_region_hold(gw_region *region);
void gw_region_release(gw_region *region); /* takes NULL */

/* Whether both ends have mapped it. Once they have, the creator's call closes the memfd. */
bool gw_region_is_shared(gw_region *region);

/* Claims room for a payload to send. Returns NULL if there is none. */
uint8_t *gw_region_claim(gw_region *region, size_t bytes, gw_region_span *span);

/* Finds a payload that the peer has sent. Fails if the span is out of bounds. */
gw_status gw_region_find(const gw_region *region, gw_region_span span, gw_piece *payload,
                         gw_error *error);

/* Gives the cells of a payload that was found back to the peer. */
void gw_region_free(gw_region *region, gw_region_span span);
