/* A node's session with the coordinator, kept as common/session/session.c keeps it. It never gives
 * up, since a node that does is one more crash. */
#pragma once

#include "tests/sim/scenario.h"

/* What a role does at each turn of its session. Each is given the node. */
typedef struct sim_conduct {
    void (*fill_registration)(void *node, Gw__Register *registration);
    void (*welcomed)(void *node);
    void (*received)(void *node, const Gw__CoordinatorMessage *message);
    void (*beat)(void *node, int64_t elapsed_ms, Gw__Heartbeat *heartbeat);
    void (*lost)(void *node);
} sim_conduct;

typedef struct sim_node {
    sim_process process;
    const sim_conduct *conduct;
    sim_end *stream;
    sim_timer timer;
    bool is_registered, has_job, is_draining;
    bool will_fail; /* a server at its next plan, a trainer in its next step, and say so */
    int64_t heard_ms, silent_ms, heartbeat_ms, lease_ms;
    const sim_end *drained_stream; /* the oracle's: on which its Drain has been heard */
} sim_node;

void sim_node_start(sim_node *node, const sim_conduct *conduct);

/* Returns false, having sent nothing, while the node is not registered. */
bool sim_node_send(sim_node *node, const Gw__NodeMessage *message);
bool sim_node_send_failure(sim_node *node, uint64_t job_id, const gw_error *why);

void sim_node_beat(sim_node *node); /* ahead of its time */
void sim_node_drain(sim_node *node);
void sim_node_leave(sim_node *node); /* and exit */

/* The three roles. */
void sim_server_start(void);
void sim_trainer_start(void);
void sim_rank_start(sim_job *job, uint32_t rank);
