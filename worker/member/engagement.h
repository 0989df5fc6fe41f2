/* A worker's part in a job under one assignment, and what it says in that name. Any thread may use
 * it, but the loop's. Once it has ended, nothing more is sent. */
#pragma once

#include "common/artifact/transfer.h"
#include "worker/member/station.h"

typedef struct gw_engagement {
    gw_station *station;
    uint64_t number;
    Gw__Assignment *assignment; /* for gw_wire_free */
} gw_engagement;

/* With the station's monitor held: takes the assignment that waits there. */
gw_engagement gw_engagement_take(gw_station *station);

/* Both fail once it has ended: the latter gives a transfer up then. */
gw_status gw_engagement_check(const gw_engagement *engagement, gw_error *error);
gw_watcher gw_engagement_watcher(const gw_engagement *engagement);

/* The coordinator asks again for whatever it missed, and needs. */
void gw_engagement_send(const gw_engagement *engagement, const Gw__NodeMessage *message);
void gw_engagement_report(const gw_engagement *engagement, const Gw__Metrics *metrics);

/* `unsaved_step` is 0 unless it is about a checkpoint that failed. */
void gw_engagement_notice(const gw_engagement *engagement, uint64_t unsaved_step,
                          const char *format, ...) GW_PRINTF(3);

/* Ends it, and tells the coordinator why. Returns false if it had already ended. */
bool gw_engagement_resign(const gw_engagement *engagement, const gw_error *why);
