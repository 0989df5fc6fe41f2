/* The rates of the processes' links. They apply to the payloads of Exchange streams, since all
 * other messages are small beside a real gradient, and have connections of their own. */
#pragma once

#include "tests/sim/world.h"

/* Rates are in bytes a second, and 0 stands for no limit. */
typedef struct sim_link {
    double send_rate, receive_rate;
    double burst_bytes; /* that pass at once after a pause, as behind a token bucket */
    bool is_processor;  /* the limit is not the link's, but that of a network thread short of a core
                         */
} sim_link;

/* Every process starts with `usual`. */
void sim_links_begin(sim_link usual);
void sim_link_slow_to(const sim_process *process, sim_link link);

/* Queues the bytes on both ends' links, and returns when they will have crossed them. */
int64_t sim_link_delay_ms(const sim_process *from, const sim_process *to, size_t bytes);

/* A fault: a step's bytes take the victim up to a second or two, for a while or for good. Returns
 * by how much that may delay the jobs. */
int64_t sim_link_slow_down(sim_process *victim);

bool sim_any_link_was_slow(void);
