#include "tests/sim/coordinator.h"

#include <string.h>

#include "common/base/memory.h"
#include "common/formats/checkpoint.h"
#include "common/rpc/message.h"
#include "server/coordinator/core/cluster.h"
#include "tests/sim/disk.h"
#include "tests/sim/faults.h"
#include "tests/sim/oracle.h"

enum {
    PROBE_MS = 3000,
    RETRY_MS = 200
};

typedef struct caller {
    gw_peer peer;
    sim_end *stream; /* NULL once it has ended */
} caller;

typedef struct coordinator {
    sim_process process;
    gw_cluster *cluster;
    gw_effects effects;
    caller **callers; /* [peer - 1] */
    size_t caller_count, caller_capacity;
    int64_t running_ms, clock_read_ms, lane_free_ms;
    int64_t doom; /* counts down to its crash; 0 for none */
} coordinator;

/* Slow work on the disk, which is done in order and then reported. */
typedef struct errand {
    sim_job *job;
    gw_output_task task;
    uint64_t step, keep;
    gw_history *history;
} errand;

sim_workload sim_coordinator_workload;

static coordinator *current;

sim_process *sim_coordinator_process(void) {
    return &current->process;
}

void sim_coordinator_doom(int64_t spared) {
    current->doom = spared + 1;
}

/* Time stands still while this process does. */
static gw_moment now(void) {
    current->running_ms += GW_MIN(sim.now_ms - current->clock_read_ms, 2L * GW_TICK_MS);
    current->clock_read_ms = sim.now_ms;
    return (gw_moment){current->running_ms, &current->effects, (double)sim.now_ms / 1e3};
}

static void carry_out(void);

static void report_errand(void *context) {
    const errand *done = context;
    if (done->task == GW_OUTPUT_SURVEY)
        gw_cluster_surveyed(current->cluster, done->job->id, done->history, now());
    else
        gw_cluster_output_done(current->cluster, done->job->id, done->task, &(gw_error){GW_OK},
                               now());
    carry_out();
}

static void run_errand(void *context) {
    errand *asked = context;
    if (asked->task == GW_OUTPUT_PRUNE)
        sim_disk_prune(asked->job, asked->step, asked->keep);
    if (asked->task == GW_OUTPUT_SURVEY)
        asked->history = sim_disk_history(asked->job);
    if (asked->task == GW_OUTPUT_FINALIZE) {
        SIM_REQUIRE(asked->job->shelf->checkpoints[asked->step], "final/ has no checkpoint");
        asked->job->shelf->final_step = asked->step;
    }
    sim_after(sim_between(0, 2), &current->process, NULL, report_errand, asked);
}

static void do_output(const gw_effect *effect, const Gw__JobStatus *status) {
    sim_job *job = sim_job_named(status->name);
    gw_output_task task = (gw_output_task)effect->code;
    if (task == GW_OUTPUT_BEGIN) {
        sim_oracle_output_begun(job, status->step);
        job->shelf->beginnings++;
    }
    if (task == GW_OUTPUT_BEGIN || task == GW_OUTPUT_REOPEN) {
        sim_disk_open_lines(job, status->step);
    } else if (task == GW_OUTPUT_RECORD) {
        sim_disk_add_line(job, status);
    } else if (task == GW_OUTPUT_END) {
        job->shelf->is_open = false;
    } else {
        errand *asked = sim_new(1, sizeof *asked);
        *asked =
            (errand){job, task, task == GW_OUTPUT_PRUNE ? status->checkpoint_step : status->step,
                     effect->number};
        current->lane_free_ms =
            GW_MAX(current->lane_free_ms, sim.now_ms) + sim_between(0, scenario.storage_ms);
        sim_after(current->lane_free_ms - sim.now_ms, &current->process, NULL, run_errand, asked);
    }
}

static void probe_ended(void *context) {
    const caller *server = context;
    if (!server->stream)
        return;
    const sim_process *asked = server->stream->far->owner;
    gw_cluster_probed(current->cluster, server->peer,
                      sim_reaches(&current->process, asked) ? asked->id : 0, "it does not answer",
                      now());
    carry_out();
}

static void carry_out_for(caller *target, const gw_effect *effect, const uint8_t *bytes) {
    sim_process *node = target->stream->far->owner;
    if (effect->kind == GW_EFFECT_SEND) {
        sim_send_packed(target->stream, bytes, effect->size);
    } else if (effect->kind == GW_EFFECT_CLOSE) {
        sim_oracle_session_closed(target->stream, (const char *)bytes);
        sim_close(target->stream, (gw_status)effect->code);
        target->stream = NULL;
    } else {
        sim_after(sim_reaches(&current->process, node) ? sim_latency_ms() : PROBE_MS,
                  &current->process, NULL, probe_ended, target);
    }
}

static const void *unpack(const gw_effect *effect, const ProtobufCMessageDescriptor *type,
                          gw_arena *arena) {
    gw_error error;
    gw_piece bytes = {gw_effect_bytes(&current->effects, effect), effect->size};
    gw_arena_clear(arena);
    const void *message = gw_unpack(gw_reader_of(&bytes), type, arena, NULL, &error);
    SIM_REQUIRE(message, "%s", error.message);
    return message;
}

/* A message that goes to many is unpacked once for the oracle. */
static void carry_out_first(size_t count) {
    const gw_effects *effects = &current->effects;
    const Gw__CoordinatorMessage *message = NULL;
    gw_arena arena;
    gw_arena_init(&arena);
    for (const gw_effect *effect = effects->items; effect < effects->items + count; effect++) {
        const uint8_t *bytes = gw_effect_bytes(effects, effect);
        caller *target = effect->peer ? current->callers[effect->peer - 1] : NULL;
        sim_coordinator_workload.effects++;
        sim_coordinator_workload.bytes += effect->size;
        if (effect->kind != GW_EFFECT_SEND)
            message = NULL;
        else if (!message || effect[-1].offset != effect->offset)
            message = unpack(effect, &gw__coordinator_message__descriptor, &arena);
        if (message && target && target->stream)
            sim_oracle_sending(target->stream->far->owner, message);
        if (target && target->stream)
            carry_out_for(target, effect, bytes);
        else if (effect->kind == GW_EFFECT_STORE)
            sim_disk_store(bytes, effect->size);
        else if (effect->kind == GW_EFFECT_OUTPUT)
            do_output(effect, unpack(effect, &gw__job_status__descriptor, &arena));
        else if (effect->kind == GW_EFFECT_LOG)
            SIM_TRACE(&current->process, "%s", (const char *)bytes);
    }
    gw_arena_clear(&arena);
}

static void carry_out(void) {
    gw_effects *effects = &current->effects;
    size_t count = effects->count;
    SIM_REQUIRE(effects->fault.status == GW_OK, "%s", effects->fault.message);
    bool crashes = count > 1 && current->doom > 0 && --current->doom == 0;
    if (count > 0)
        carry_out_first(crashes ? (size_t)sim_between(0, (int64_t)count - 1) : count);
    gw_effects_clear(effects);
    if (crashes)
        sim_crash(&current->process, false);
}

static void node_spoke(sim_end *end, const void *message) {
    caller *from = end->context;
    if (!from) {
        SIM_MUST(gw_reserve(&current->callers, &current->caller_capacity, current->caller_count + 1,
                            sizeof(void *), &error));
        end->context = from = current->callers[current->caller_count++] = sim_new(1, sizeof *from);
        *from = (caller){current->caller_count, end};
    }
    sim_coordinator_workload.messages++;
    sim_oracle_heard(end->far, message);
    gw_cluster_received(current->cluster, from->peer, "here", message, now());
    carry_out();
}

static void node_gone(sim_end *end, const gw_error *why) {
    caller *gone = end->context;
    if (!gone)
        return;
    gone->stream = NULL;
    gw_cluster_peer_lost(current->cluster, gone->peer, why->message, now());
    carry_out();
}

static void tick(void *context) {
    sim_after(GW_TICK_MS, &current->process, NULL, tick, NULL);
    gw_cluster_tick(current->cluster, now());
    carry_out();
}

static void release(void *process) {
    coordinator *gone = process;
    gw_cluster_destroy(gone->cluster);
    gw_effects_free(&gone->effects);
    free(gone->callers);
}

void sim_coordinator_start(void) {
    static const sim_handler callers = {&gw__node_message__descriptor, node_spoke, node_gone};
    current = sim_process_new(SIM_COORDINATOR, sizeof *current, release);
    current->process.callers = &callers;
    current->clock_read_ms = sim.now_ms;
    gw_cluster_options options = {SIM_LEASE_MS, "/jobs", sim_disk_generation(),
                                  current->process.id << 32};
    SIM_MUST(gw_cluster_create(&options, &current->cluster, &error));
    sim_oracle_coordinator_started();
    SIM_EACH_JOB (job) {
        job->shelf->is_open = false;
        if (job->shelf->record)
            SIM_MUST(gw_cluster_restore_job(current->cluster, job->shelf->record,
                                            sim_disk_history(job), now(), &error));
    }
    sim_after(GW_TICK_MS, &current->process, NULL, tick, NULL);
    carry_out();
}

static bool is_listening(void) {
    return !current->process.is_dead && current->process.frozen_until_ms <= sim.now_ms;
}

typedef struct job_file {
    Gw__Setting settings[24], *list[24];
    gw_short_text numbers[24];
    size_t count;
} job_file;

static void set_text(job_file *file, const char *key, const char *value) {
    Gw__Setting *added = file->list[file->count] = &file->settings[file->count];
    gw__setting__init(added);
    added->key = (char *)key;
    added->value = (char *)value;
    file->count++;
}

static void set_number(job_file *file, const char *key, uint64_t value) {
    gw_short_text *number = &file->numbers[file->count];
    gw_format(number->text, sizeof number->text, "%" PRIu64, value);
    set_text(file, key, number->text);
}

static void write_job_file(const sim_job *job, job_file *file) {
    set_text(file, "name", job->name);
    set_text(file, "model.from", "/model");
    set_text(file, "model.context", "8");
    set_text(file, "data.path", "/data");
    set_text(file, "exchange.codec", gw_codec_names[job->model.codec]);
    set_number(file, "train.steps", job->model.steps);
    set_number(file, "train.batch", job->model.slots);
    if (job->least_workers < job->model.slots) /* or else the workers at the start decide */
        set_number(file, "train.slots", job->model.slots);
    set_number(file, "train.seed", job->model.seed);
    set_number(file, "exchange.bucket", job->bucket_bytes);
    set_number(file, "exchange.in_flight", job->in_flight);
    set_number(file, "workers.min", job->least_workers);
    set_number(file, "workers.attempts", job->attempts);
    set_number(file, "checkpoint.every", job->checkpoint_every);
    set_number(file, "checkpoint.keep", job->checkpoint_keep);
    if (job->timeout_ms)
        set_number(file, "exchange.timeout", job->timeout_ms / 1000);
}

void sim_coordinator_submit(void *context) {
    static gw_submission submission;
    sim_job *job = context;
    if (is_listening()) {
        job_file file = {0};
        write_job_file(job, &file);
        Gw__SubmitJobRequest request = GW__SUBMIT_JOB_REQUEST__INIT;
        request.job_id = job->id;
        request.settings = file.list;
        request.n_settings = file.count;
        const Gw__JobStatus *status;
        SIM_MUST(gw_cluster_check_request(current->cluster, &request, &submission, &error));
        submission.history = *sim_disk_history(job);
        SIM_MUST(gw_cluster_submit(current->cluster, &submission, now(), &status, &error));
        carry_out();
    }
    if (!job->shelf->record)
        sim_after(RETRY_MS, NULL, NULL, sim_coordinator_submit, job);
}

/* It is refused before the job has been submitted, and after its end. */
static void control(const sim_job *job, gw_control asked) {
    Gw__JobRequest request = GW__JOB_REQUEST__INIT;
    gw_error error;
    request.name = (char *)job->name;
    if (is_listening() && !gw_cluster_control(current->cluster, &request, asked, now(), &error))
        carry_out();
}

void sim_coordinator_pause(const sim_job *job) {
    control(job, GW_CONTROL_PAUSE);
}

void sim_coordinator_resume(void *job) {
    control(job, GW_CONTROL_RESUME);
    if (!is_listening())
        sim_after(RETRY_MS, NULL, NULL, sim_coordinator_resume, job);
}

void sim_coordinator_drain(const sim_process *node) {
    gw_error error;
    gw_peer peer;
    if (is_listening() && !gw_cluster_drain(current->cluster, node->name, now(), &peer, &error))
        carry_out();
}

void sim_coordinator_ask_checkpoint(const sim_job *job) {
    gw_error error;
    uint64_t step;
    if (is_listening())
        gw_cluster_request_checkpoint(current->cluster, job->name, &step, &error);
}

gw_status sim_coordinator_upload(const sim_process *from, sim_job *job, uint64_t step,
                                 const float *replica, sim_upload *upload) {
    gw_short_text name = gw_checkpoint_name(step);
    const char *directory;
    gw_error error;
    upload->is_moving = false;
    if (!sim_reaches(from, &current->process))
        return GW_UNREACHABLE;
    if (upload->taker != &current->process) {
        GW_TRY(gw_cluster_expects_output(current->cluster, job->id, name.text, &directory, &error));
        *upload = (sim_upload){&current->process, job->shelf->beginnings, true};
        return GW_UNREACHABLE;
    }
    if (upload->beginnings != job->shelf->beginnings)
        return GW_FAILED;
    SIM_TRACE(from, "has uploaded %s", name.text);
    sim_disk_add_checkpoint(job, step, replica);
    gw_cluster_output_stored(current->cluster, job->id, name.text, now());
    carry_out();
    return current->process.is_dead ? GW_UNREACHABLE : GW_OK;
}
