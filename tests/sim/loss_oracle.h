/* The part of the oracle that allows no excuse by faults: a coordinator never has a worker drop a
 * replica that is newer than all it goes on from, and every loss is an event with the true count.
 */
#pragma once

#include "tests/sim/node.h"

void sim_loss_oracle_begin(void);
void sim_loss_oracle_coordinator_started(void);
void sim_loss_oracle_backup_restored(void);

void sim_loss_oracle_heard(const gw_stream *from, const Gw__NodeMessage *message);
void sim_loss_oracle_sending(sim_process *to, const Gw__CoordinatorMessage *message);

/* The first two come before the oracle has moved the job to `step`. */
void sim_loss_oracle_going_back(const sim_job *job, uint64_t step);
void sim_loss_oracle_planned(const sim_job *job, uint64_t step);
void sim_loss_oracle_committed(const sim_job *job);
void sim_loss_oracle_event(const sim_job *job, const Gw__Event *event); /* once, as it is stored */
