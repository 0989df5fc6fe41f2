/* The design's invariants. The drivers tell the oracle of every event that bears on one, and it
 * judges by what it has seen for itself, never by the coordinator's state. */
#pragma once

#include "tests/sim/disk.h"
#include "tests/sim/worker.h"

/* What has happened in all worlds so far: each kind of the jobs' events, and then these. */
enum {
    SIM_SAW_LATE_COMMIT = GW__EVENT_KIND__EVENT_KIND_SLOTS_DEALT + 1,
    SIM_SAW_CUTS_CHANGE,
    SIM_SAW_VALIDATION_ORDERED,
    SIM_SAW_RANK_LOST,
    SIM_SAW_DEADLY_SLOT,
    SIM_SAW_PAUSE,
    SIM_SIGHTING_COUNT
};

extern uint64_t sim_sightings[SIM_SIGHTING_COUNT];

void sim_oracle_begin(void);

uint64_t sim_oracle_committed_step(const sim_job *job);
bool sim_oracle_is_in_force(const sim_worker *worker); /* its plan, as far as can be seen */
bool sim_oracle_is_over(const sim_job *job);
void sim_oracle_judge_end(const sim_job *job);

/* The coordinator. */
void sim_oracle_coordinator_started(void);
void sim_oracle_heard(const sim_end *from, const Gw__NodeMessage *message);
void sim_oracle_sending(sim_process *to, const Gw__CoordinatorMessage *message);
void sim_oracle_session_closed(const sim_end *end, const char *why);
void sim_oracle_storing(sim_job *job, const Gw__JobRecord *record);
void sim_oracle_recording(const sim_job *job, uint64_t step, const sim_line *line);
void sim_oracle_output_begun(sim_job *job, uint64_t step);

/* The nodes. */
void sim_oracle_plan_accepted(const sim_process *server, const Gw__Plan *plan);
void sim_oracle_slot_begun(const sim_worker *worker, uint64_t step, uint32_t slot);
void sim_oracle_reported(sim_worker *worker, const Gw__Report *report);
void sim_oracle_applied(sim_worker *worker);
void sim_oracle_answered(const sim_worker *worker, const Gw__Position *answer);
void sim_oracle_complained(const sim_worker *worker, const gw_error *why);
void sim_oracle_save_failed(const sim_worker *worker);
void sim_oracle_slot_killed(const sim_worker *worker);
void sim_oracle_rank_finished(const sim_worker *rank);

/* The faults that excuse something. With one witness, a corrupt replica makes a tie. */
void sim_oracle_rank_harmed(const sim_job *job);
void sim_oracle_corrupted(sim_worker *worker, uint32_t witnesses);
