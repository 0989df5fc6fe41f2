/* The coordinator's state directory: a lock, and an SQLite database of jobs and the generation.
 * Written when a job is submitted, planned, recovered or ended; never for a step. Everything here
 * blocks, and is for one thread at a time.
 *
 * A fault is GW_TIMEOUT if another process has locked the database, GW_EXHAUSTED if the disk is
 * full, GW_INVALID if the file is not one that can be used, and otherwise GW_FAILED. */
#pragma once

#include "server/coordinator/core/effects.h"

typedef struct gw_store gw_store;

/* Creates the directory if it is missing. Refuses one that is in use, or of a format that it cannot
 * read. A database that exists opens on a full disk too. */
gw_status gw_store_open(const char *directory, gw_store **store, gw_error *error);
void gw_store_close(gw_store *store);

/* The highest that was ever written. */
gw_status gw_store_generation(gw_store *store, uint64_t *generation, gw_error *error);

/* The oldest first. */
gw_status gw_store_each_job(gw_store *store,
                            gw_status (*visit)(void *context, const Gw__JobRecord *, gw_error *),
                            void *context, gw_error *error);

/* Carries out GW_EFFECT_STORE and GW_EFFECT_DELETE effects in one transaction, which outlasts a
 * power loss once this has returned. A record replaces any of its name. After a failure, the same
 * changes may be written again. */
gw_status gw_store_write(gw_store *store, const gw_effects *changes, gw_error *error);
