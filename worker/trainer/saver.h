/* A worker's checkpoints. The trainer's thread makes a copy in memory; a thread of the
 * saver's own hashes it and uploads it. There is one copy, so one checkpoint at a time. */
#pragma once

#include "worker/trainer/snapshot.h"

struct gw_trainer;
typedef struct gw_saver gw_saver;

/* Does nothing if `*saver` is already there. */
gw_status gw_saver_create(struct gw_trainer *trainer, gw_saver **saver, gw_error *error);

/* An upload that is under way goes on until it or the job has ended. Takes NULL. */
void gw_saver_destroy(gw_saver *saver);

/* Waits for the last upload, if that is still under way, and copies the replica. */
gw_status gw_saver_copy(gw_saver *saver, uint64_t step, gw_error *error);

/* Sends any copy off, or forgets it. Both take NULL. A failed upload becomes a notice. */
void gw_saver_send(gw_saver *saver);
void gw_saver_drop_copy(gw_saver *saver);

/* Copies, sends and waits, for as long as the duty at hand lasts. */
gw_status gw_saver_save(gw_saver *saver, uint64_t step, gw_error *error);
