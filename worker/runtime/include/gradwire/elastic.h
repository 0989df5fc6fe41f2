/* libgradwire for an elastic program: one that computes whichever slots it is given, and can save
 * and load its state. Its workers may then die and join at any time.
 *
 *     gw_elastic_open(&options, tensors, count, &elastic, &error);
 *     while (gw_elastic_next(elastic, &errand, &error) == GW_OK && errand->kind < GW_ERRAND_DONE)
 *         GW_ERRAND_STEP:  bind, begin, push, flush and commit, as in gradwire.h; then apply
 *         GW_ERRAND_SAVE:  gw_elastic_save(elastic, files, count, &error);
 *         GW_ERRAND_LOAD:  gw_elastic_file(elastic, name, &size);    for each of its files
 *     gw_elastic_close(elastic, NULL);
 *
 * A slot's gradient must follow from the state, the step and the slot alone, and the state may
 * change only by a committed step or a load. One thread at a time may call these, but for
 * gw_elastic_drain. None of it survives fork. */
#ifndef GRADWIRE_ELASTIC_H
#define GRADWIRE_ELASTIC_H

#include <gradwire/gradwire.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct gw_elastic gw_elastic;

/* A key of a job file, and its value as it would stand there. */
typedef struct gw_setting {
    const char *key, *value;
} gw_setting;

/* When a trait that differs counts as a change. */
typedef enum gw_trait_kind {
    GW_TRAIT_SETTING = 0, /* always */
    GW_TRAIT_MODEL = 1,   /* always, and no checkpoint can be continued across it */
    GW_TRAIT_START = 2,   /* unless the program joins workers that are running */
    GW_TRAIT_RESULT = 3   /* only if the program would be given a finished job's result */
} gw_trait_kind;

/* A fact that tells this program from an edited one. It is compared with the job's trait of the
 * same name and scope, if the job has one. Each text is printable UTF-8 of up to 255 bytes. */
typedef struct gw_trait {
    const char *name;  /* for a person, such as "the learning rate" */
    const char *value; /* must be equal; or, beside a sketch, what a difference means; or NULL */
    const char *scope; /* what else it depends on, such as the kind of device; or NULL */
    gw_trait_kind kind;

    /* Up to 32 numbers that other hardware may round differently. Their Euclidean distance from the
     * job's must be within the larger of the two tolerances. */
    const double *sketch;
    size_t sketch_count;
    double tolerance;
} gw_trait;

/* Start from GW_ELASTIC_OPTIONS_INIT. A field left 0 or NULL has its default. */
typedef struct gw_elastic_options {
    size_t size; /* of this structure, so that it can grow */

    /* `name`, `train.steps` and `train.slots` are needed. These, `train.seed` and `exchange.codec`
     * ("none" by default) must be the same on all workers. So must `exchange.ratio`, and
     * `train.local_steps` with the section `outer`, which the program itself carries out. Each
     * worker has its own `train.log_every` and `exchange.min_rate`. The first worker decides the
     * rest of the sections `exchange`, `workers` and `checkpoint`. A program that sets
     * `train.eval_every`, on all its workers, gets GW_ERRAND_VALIDATE. */
    const gw_setting *settings;
    size_t setting_count;

    /* "HOST:PORT" for other workers to fetch the state from. By default it listens on a free port,
     * on the route to the coordinator, and advertises that. */
    const char *listen, *advertise;

    /* What it computes on, in words. `status` says when a job has mixed kinds. */
    const char *kind;

    /* As in gw_exchange_options. */
    const char *coordinator, *tls, *device;
    uint64_t connect_timeout_ms;
    bool insecure;
    bool (*should_stop)(void *context);
    void *context;

    /* The program's description, of up to 1,024 traits, which the job's checkpoints keep. */
    const gw_trait *traits;
    size_t trait_count;

    /* What to do if the settings or the traits differ from those of an earlier run under this name:
     * "error" (the default), "restart" or "continue". A job that has workers refuses in any case.
     */
    const char *on_change;

    /* The program can take a step that has no slots, by binding, committing and applying as usual.
     * It then joins a running job without a pause: it loads the state of some step, and replays
     * those that were committed meanwhile. Otherwise the job waits while it fetches the state. */
    bool replays;
} gw_elastic_options;

#define GW_ELASTIC_OPTIONS_INIT                                                                    \
    { .size = sizeof(gw_elastic_options) }

/* Registers for the job of that name, and brings it into being if need be: it then goes on from
 * that name's newest checkpoint. Does not wait for other workers. Copies what it is given. */
GW_API gw_status gw_elastic_open(const gw_elastic_options *options, const gw_tensor *manifest,
                                 size_t tensor_count, gw_elastic **elastic, gw_error *error);

/* Leaves at once, and the job goes on with the others. A `failure` other than NULL says why the
 * program cannot go on; that fails a job which has yet to commit a step and has no other worker to
 * try, or which has lost too many workers at one step. Keep every gradient and average alive until
 * this has returned. Takes NULL. */
GW_API void gw_elastic_close(gw_elastic *elastic, const char *failure);

/* Fails the job for all its workers, as when its weights are no longer finite. A checkpoint that is
 * on its way arrives first. Only gw_elastic_close may follow. */
GW_API void gw_elastic_fail(gw_elastic *elastic, const char *reason);

typedef enum gw_errand_kind {
    /* Call gw_elastic_set_validation for each of the slots of `step`, without changing the state.
     */
    GW_ERRAND_VALIDATE = -1,

    /* Compute `step` through `exchange`, which may be another each time: so bind the averages
     * anew. If any of its functions fails, drop the step and ask for the next errand. The memory of
     * its gradients may then still be read, and must stay alive; it may be written. */
    GW_ERRAND_STEP = 0,
    GW_ERRAND_SAVE = 1,     /* call gw_elastic_save; the first errand is always this one */
    GW_ERRAND_LOAD = 2,     /* replace the state with that of gw_elastic_file */
    GW_ERRAND_DONE = 3,     /* the job has succeeded, and the state is its last */
    GW_ERRAND_DISMISSED = 4 /* it has handed its work over */
} gw_errand_kind;

typedef struct gw_errand {
    gw_errand_kind kind;
    gw_exchange *exchange; /* only for GW_ERRAND_STEP; never close it */
    const gw_step *step;   /* only for GW_ERRAND_STEP and GW_ERRAND_VALIDATE */
    const char *digest;    /* only for GW_ERRAND_DONE: the job's, in hexadecimal */
    bool may_show;         /* only for GW_ERRAND_SAVE: gw_elastic_show is enough */
    bool is_last;          /* only for GW_ERRAND_SAVE: this state may become the job's final/ */
    bool leads; /* in a step it has slot 0; at GW_ERRAND_DONE one of the job's workers has this */
} gw_errand;

/* Says that the last errand is over, and waits for the next, which is valid until then. It waits
 * for as long as the job is paused, lacks nodes, or has no place for this worker. It fails once the
 * job has, or if this worker does not fit it. */
GW_API gw_status gw_elastic_next(gw_elastic *elastic, const gw_errand **errand, gw_error *error);

typedef struct gw_file {
    const char *name; /* without a directory, other than "additional_chat_templates/" */
    const void *bytes;
    size_t size; /* not 0 */
} gw_file;

/* Copies the whole state, as up to 64 files. They become a checkpoint, or a newcomer's state.
 * "model.safetensors" must be among them, and gives the job its digest. All that end in
 * ".safetensors" must have the same bytes on every worker, which is checked. The job's final/ has
 * all but "optimizer.safetensors", so a load of the last step may lack that one. */
GW_API gw_status gw_elastic_save(gw_elastic *elastic, const gw_file *files, size_t count,
                                 gw_error *error);

/* As gw_elastic_save, but without a copy. The bytes must stay as they are until `release` has been
 * called with `context`. That happens exactly once, on the program's thread, within this or a later
 * call; at the latest within gw_elastic_close. `release` may be NULL, and must not call the
 * library. The first state, and up to three later ones, may be on loan at once. */
GW_API gw_status gw_elastic_lend(gw_elastic *elastic, const gw_file *files, size_t count,
                                 void (*release)(void *context), void *context, gw_error *error);

/* Instead of saving, if the errand has `may_show`: the job only wants to compare the state with the
 * other workers', so it is read during the call and needs no copy. A file may come in parts, which
 * are neighbouring entries with the same name. Only the ".safetensors" files are needed. */
GW_API gw_status gw_elastic_show(gw_elastic *elastic, const gw_file *parts, size_t count,
                                 gw_error *error);

/* During GW_ERRAND_STEP, before the commit: gives a checksum of the weights that the gradients were
 * computed from. The step is committed only if all workers give the same one; otherwise those in
 * the minority load the others' state. Without it, replicas are compared only when they are saved.
 */
GW_API void gw_elastic_set_fingerprint(gw_elastic *elastic, uint64_t fingerprint);

typedef enum gw_metric {
    GW_METRIC_LEARNING_RATE = 0,
    GW_METRIC_GRADIENT_NORM = 1,
    GW_METRIC_EPOCH = 2,
    GW_METRIC_TOKENS = 3 /* of all slots in this step, for the job's tokens per second */
} gw_metric;

/* During GW_ERRAND_STEP, after the commit: sets a figure of the job's status and log, for this step
 * and for later ones until it is set again or a state is loaded. */
GW_API void gw_elastic_set_metric(gw_elastic *elastic, gw_metric metric, double value);

/* During GW_ERRAND_STEP, after the commit: adds a value to this step's line of metrics. A name has
 * up to 63 bytes, and a step up to 64 values. Any worker's may be the ones that are recorded. */
GW_API gw_status gw_elastic_log(gw_elastic *elastic, const char *name, double value,
                                gw_error *error);

/* Makes the state's step the job's last, so that the job succeeds early. Call it during
 * GW_ERRAND_STEP after the commit. Keep that fact in the state, and call it again during each
 * GW_ERRAND_LOAD of such a state. One worker's call is enough, if that worker lives on. */
GW_API void gw_elastic_stop(gw_elastic *elastic);

/* Shows that an errand which takes longer than `exchange.timeout` does not hang. Returns false
 * once the errand has been called off, so that a long step can be dropped early. */
GW_API bool gw_elastic_note_progress(gw_elastic *elastic);

#define GW_SHARED_BYTES 16384

/* The next three are for GW_ERRAND_STEP, after the commit. They let workers divide what follows
 * from the state, such as an evaluation: each computes those results that nobody has shared yet.
 * Keys are the program's own, and last for that step. The first result for a key counts on all
 * workers, unless one was cut off from the coordinator at the time. */
GW_API gw_status gw_elastic_share(gw_elastic *elastic, uint64_t key, const void *bytes, size_t size,
                                  gw_error *error);

/* Copies the key's result to `bytes`, which has room for GW_SHARED_BYTES. The size is 0 if there is
 * none yet. It waits only if this worker has shared one, to learn whether that came first. */
GW_API gw_status gw_elastic_shared(gw_elastic *elastic, uint64_t key, void *bytes, size_t *size,
                                   gw_error *error);

/* For a task that one worker is to do, such as writing a log. If `*is_mine`, do it and then share
 * the key. The other workers wait here for that, and one of them gets the task if its owner is
 * lost. A worker that is catching up neither waits nor gets it. */
GW_API gw_status gw_elastic_claim(gw_elastic *elastic, uint64_t key, bool *is_mine,
                                  gw_error *error);

/* During GW_ERRAND_VALIDATE: gives the mean loss over that slot's share of the validation data,
 * which has `weight` samples or tokens. The job's validation loss is the weighted mean. */
GW_API gw_status gw_elastic_set_validation(gw_elastic *elastic, uint32_t slot, double loss,
                                           uint64_t weight, gw_error *error);

/* During GW_ERRAND_LOAD: the bytes of a file that was saved, or NULL if there is none such. State
 * that comes from a checkpoint also has "checkpoint.json", with the description that it was saved
 * under. */
GW_API const void *gw_elastic_file(gw_elastic *elastic, const char *name, size_t *size);

/* Asks to finish the step and hand over, as on SIGTERM; errands go on until GW_ERRAND_DISMISSED.
 * If it is the last, and its steps could not be saved, gw_elastic_next fails instead of that
 * errand. A program that can no longer finish the step may drop it, and ask for the next errand.
 * Any thread may call this, and so may `should_stop`, but a signal handler may not. */
GW_API void gw_elastic_drain(gw_elastic *elastic);

#ifdef __cplusplus
}
#endif

#endif
