/* The coordinator's state directory: a lock, and an SQLite database of jobs and the generation.
 * Written when a job is submitted, planned, recovered or ended; never for a step. */
#pragma once

#include "common/base/reader.h"
#include "common/wire/protocol.h"

typedef struct gw_store gw_store;

/* Creates the directory if it is missing. Refuses one that is in use, or of a format that it cannot
 * read. */
gw_status gw_store_open(const char *directory, gw_store **store, gw_error *error);
void gw_store_close(gw_store *store);

/* The highest that was ever put. */
gw_status gw_store_generation(gw_store *store, uint64_t *generation, gw_error *error);

/* The oldest first. */
gw_status gw_store_each_job(gw_store *store,
                            gw_status (*visit)(void *context, const Gw__JobRecord *, gw_error *),
                            void *context, gw_error *error);

/* `record` is a packed JobRecord, which replaces any of its name. Durable on return. */
gw_status gw_store_put_job(gw_store *store, gw_piece record, gw_error *error);
gw_status gw_store_delete_job(gw_store *store, const char *name, gw_error *error);
