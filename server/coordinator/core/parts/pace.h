/* How fast each worker is, and which slots it gets. The deal does not change the result. */
#pragma once

#include "server/coordinator/core/parts/replicas.h"

enum {
    GW_SLOW_LIMIT = 8
};

typedef struct gw_pace {
    const gw_spec *spec;
    const gw_replicas *replica;
    int64_t step_began_ms, last_step_ms, longest_step_ms, window_began_ms;
    uint32_t steps_timed, uneven_windows;
    uint32_t window_steps; /* 0 during a plan's first step */
    double *paces;         /* [slot], scratch */
    struct gw_bid *bids;   /* likewise */
    char slow[GW_SLOW_LIMIT][192], *slow_list[GW_SLOW_LIMIT];
    size_t slow_count;
} gw_pace;

gw_status gw_pace_allocate(gw_pace *pace, gw_error *error);
void gw_pace_free(gw_pace *pace);

/* Gives each slot to a holder of the replica. */
void gw_pace_deal_slots(gw_pace *pace, gw_node **slot_members);

void gw_pace_start_plan(gw_pace *pace, gw_moment at);
void gw_pace_time_report(const gw_pace *pace, gw_node *node, const Gw__Report *report);

/* At each commit. Returns how many times as fast a new deal would be, or 0 to keep this one. */
double gw_pace_time_step(gw_pace *pace, uint32_t workers, gw_moment at);

void gw_pace_name_slow_workers(gw_pace *pace);

/* NULL unless a worker computes slowly all the time, or has a slow link. */
gw_node *gw_pace_slowest(const gw_pace *pace);
