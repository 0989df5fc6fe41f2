/* A job's current plan: which worker has each slot, and which servers it uses. */
#pragma once

#include "server/coordinator/core/parts/pace.h"

typedef struct gw_plan_server {
    gw_node *node;
    double speed; /* its weight, corrected by measurement; slow_nodes.c writes it */
    bool has_accepted;
} gw_plan_server;

typedef struct gw_plan {
    const gw_spec *spec;
    const gw_members *members;
    gw_node **slot_members;                /* [slot] */
    uint64_t *slot_summers;                /* [slot]; host_groups.c writes this and the next two */
    uint32_t sender_count, sent_gradients; /* the workers that send to the servers, and their sum */
    uint64_t *slot_keepers;                /* [slot]; kept_slots.c writes this */
    gw_plan_server *servers;
    uint64_t *server_ids; /* these, and `worker_count`, outlast the plan */
    uint32_t worker_count, server_count, server_id_count, accepted_count;
    Gw__Plan *message; /* kept until the workers have it */
    bool has_started;  /* the workers have had a plan, now or earlier */
    bool is_change_wanted;
    bool is_for_one_step; /* its slots were dealt by who had kept them */
    int64_t change_wanted_ms;
    int64_t hurried_ms; /* since when a drain or a pause has waited for a round; valid if so */
    bool is_hurried;
    char lack_of_room[GW_CAUSE_BYTES]; /* a server's words, if it had no memory for the last plan */
} gw_plan;

gw_status gw_plan_allocate(gw_plan *plan, gw_error *error);
void gw_plan_free(gw_plan *plan);
gw_status gw_plan_restore(gw_plan *plan, const Gw__JobRecord *record, gw_error *error);

/* Deals the slots, and takes these servers. */
gw_status gw_plan_assign(gw_plan *plan, gw_pace *pace, gw_node *const *servers, uint32_t count,
                         gw_error *error);

/* Takes ownership of the message, and sends it to the servers. */
void gw_plan_propose(gw_plan *plan, Gw__Plan *message, gw_moment at);

/* Returns true once every server has accepted, and then sends the plan to the workers. */
bool gw_plan_accept(gw_plan *plan, gw_plan_server *server, gw_moment at);

void gw_plan_note_lack_of_room(gw_plan *plan, const char *why);
gw_plan_server *gw_plan_find_server(const gw_plan *plan, uint64_t process_id);
bool gw_plan_had_server(const gw_plan *plan, uint64_t process_id);
void gw_plan_remove_server(gw_plan *plan, gw_plan_server *server);

/* True if a rank, such as a stock gRPC client, could not follow the job to another plan. */
bool gw_plan_is_pinned(const gw_plan *plan);

/* Asks for another plan at the next commit, unless this one is pinned. */
void gw_plan_want_change(gw_plan *plan, gw_moment at);

/* Whether a drain or a pause cannot wait for the end of the present round of local steps. */
bool gw_plan_must_give_up_round(gw_plan *plan, const gw_pace *pace, bool is_pausing, gw_moment at);

/* Releases the servers and the slots. The workers learn of it from their next order or plan. */
void gw_plan_end(gw_plan *plan, gw_moment at);

/* Each sets the numbers of nodes that the status shows: for a paused job, and for an ended one. */
void gw_plan_forget(gw_plan *plan);
void gw_plan_settle(gw_plan *plan);
