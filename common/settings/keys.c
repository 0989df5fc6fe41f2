#include "common/settings/keys.h"

#include <string.h>

#include "common/codec/codec.h"
#include "common/manifest/planner.h"

static const char *const families[] = {"gpt2",  "llama", "mixtral", "mistral",
                                       "qwen2", "qwen3", NULL};
static const char *const formats[] = {"text", "u16", "u32", "llmc", "npy", NULL};
static const char *const truths[] = {"false", "true", NULL};
static const char *const precisions[] = {"fp32", "bf16", NULL};
static const char *const optimizers[] = {"adamw", "muon", NULL};
static const char *const schedules[] = {"cosine", "linear", "constant", NULL};

#define KEY(field) #field, offsetof(gw_settings, field)
#define KEY_AS(name, field) name, offsetof(gw_settings, field)

// clang-format off
const gw_key gw_keys[] = {
    {KEY(name), GW_KEY_NAME, 0, 0, NULL, "what the job is called; by default after its file, if that has letters or digits"},

    {KEY(model.from), GW_KEY_PATH, 0, 0, NULL, "a Hugging Face model to start from: a directory, or OWNER/NAME on the hub"},
    {KEY(model.family), GW_KEY_CHOICE, 0, 0, "gpt2", "the architecture of a new model", families},
    {KEY(model.layers), GW_KEY_INTEGER, 1, 1024, NULL, "transformer blocks"},
    {KEY(model.heads), GW_KEY_INTEGER, 1, 1024, NULL, "attention heads; must divide the width"},
    {KEY(model.width), GW_KEY_INTEGER, 1, 65536, NULL, "values in each token's vector"},
    {KEY(model.vocab), GW_KEY_INTEGER, 2, 1 << 22, "256", "distinct tokens"},
    {KEY(model.context), GW_KEY_INTEGER, 1, 1 << 20, NULL, "tokens in a sequence"},
    {KEY(model.hidden_width), GW_KEY_INTEGER, 1, 1 << 18, NULL,
     "values inside an MLP (default: 4 times the width for gpt2, and about 8/3 for the others)"},
    {KEY(model.kv_heads), GW_KEY_INTEGER, 1, 1024, NULL,
     "all but gpt2: heads of keys and values; must divide the heads (default: model.heads)"},
    {KEY(model.head_width), GW_KEY_INTEGER, 2, 65536, NULL,
     "all but gpt2: values in each head; must be even (default: the width divided by the heads)"},
    {KEY(model.window), GW_KEY_INTEGER, 1, 1 << 20, NULL,
     "mistral and mixtral: the latest tokens that each token attends to (default: all)"},
    {KEY(model.tied), GW_KEY_CHOICE, 0, 0, "false",
     "all but gpt2: whether the head is the token table", truths},
    {KEY(model.rope_theta), GW_KEY_NUMBER, 1, 1e12, "10000",
     "all but gpt2: the base of the rotary positions"},
    {KEY(model.experts), GW_KEY_INTEGER, 1, 256, "8", "mixtral: MLPs in each block"},
    {KEY(model.experts_per_token), GW_KEY_INTEGER, 1, 256, "2", "mixtral: how many a token uses"},
    {KEY(model.dropout), GW_KEY_NUMBER, 0, 1, NULL,
     "the rate of every dropout that the family has (default: 0, or as the config of model.from says)", .below_most = true},

    {KEY(data.path), GW_KEY_PATH, 0, 0, NULL, "the training data: a file, a directory or a glob"},
    {KEY(data.format), GW_KEY_CHOICE, 0, 0, NULL, "how to read it (default: detected)", formats},
    {KEY(data.validation), GW_KEY_VALIDATION, 0, 1, "0",
     "the final fraction to hold out, or a path like data.path", .below_most = true},
    {KEY(data.prefetch), GW_KEY_INTEGER, 0, 64, "3", "batches loaded ahead"},
    {KEY(data.mounted), GW_KEY_CHOICE, 0, 0, "false",
     "whether workers read the data's paths themselves, so that submit need not upload it", truths},

    {KEY(train.steps), GW_KEY_INTEGER, 1, 1e10, NULL, "optimizer steps"},
    {KEY(train.epochs), GW_KEY_INTEGER, 1, 1e6, NULL, "passes over the data, instead of steps"},
    {KEY(train.batch), GW_KEY_INTEGER, 1, 1 << 20, NULL, "sequences in a step, over all slots"},
    {KEY(train.slots), GW_KEY_INTEGER, 1, GW_SLOT_LIMIT, NULL,
     "fixed shares of the batch (default: the workers at the start)"},
    {KEY(train.local_steps), GW_KEY_INTEGER, 1, GW_LOCAL_STEP_LIMIT, "1",
     "steps that each slot takes by itself between two exchanges, for slow links"},
    {KEY(train.micro_batch), GW_KEY_INTEGER, 1, 1 << 20, NULL,
     "sequences in one pass (default: a slot's whole share)"},
    {KEY(train.recompute), GW_KEY_CHOICE, 0, 0, "false",
     "whether the backward pass computes each block's activations again, to save memory", truths},
    {KEY(train.precision), GW_KEY_CHOICE, 0, 0, "fp32", "of the matrix products", precisions},
    {KEY(train.seed), GW_KEY_INTEGER, 0, 0x1p64, "0", "for weights, sample order and rounding"},
    {KEY(train.aux_weight), GW_KEY_NUMBER, 0, 1e3, "0.001", "mixtral: of the load-balancing loss"},
    {KEY(train.log_every), GW_KEY_INTEGER, 1, 1e10, "10", "steps between lines of progress"},
    {KEY(train.eval_every), GW_KEY_INTEGER, 0, 1e10, "0",
     "steps between validations; 0 for only the last"},

    {KEY(optimizer.kind), GW_KEY_CHOICE, 0, 0, "adamw",
     "with muon, the blocks' matrices get Muon, and all else AdamW", optimizers},
    {KEY(optimizer.lr), GW_KEY_NUMBER, 0, 1e3, "1e-3",
     "the peak learning rate; with model.from, the default is " GW_FINE_TUNING_RATE},
    {KEY(optimizer.min_lr), GW_KEY_NUMBER, 0, 1e3, "0", "the rate that the schedule ends at"},
    {KEY(optimizer.warmup), GW_KEY_INTEGER, 0, 1e10, "0", "steps over which the rate rises"},
    {KEY(optimizer.schedule), GW_KEY_CHOICE, 0, 0, "cosine", "how the rate falls", schedules},
    {KEY(optimizer.beta1), GW_KEY_NUMBER, 0, 1, "0.9", "AdamW's decay of the first moment, and Muon's momentum", .below_most = true},
    {KEY(optimizer.beta2), GW_KEY_NUMBER, 0, 1, "0.999", "AdamW's decay of the second moment", .below_most = true},
    {KEY(optimizer.eps), GW_KEY_NUMBER, 1e-30, 1, "1e-8", "what AdamW adds to its denominator"},
    {KEY(optimizer.weight_decay), GW_KEY_NUMBER, 0, 1e3, "0.01",
     "on tensors of two or more dimensions"},
    {KEY(optimizer.clip), GW_KEY_NUMBER, 0, 1e30, "1", "the largest gradient norm; 0 for no limit"},

    {KEY(outer.lr), GW_KEY_NUMBER, 1e-6, 1e3, "0.7",
     "with local steps: the rate at which the slots' mean change is applied"},
    {KEY(outer.momentum), GW_KEY_NUMBER, 0, 1, "0.9",
     "with local steps: its Nesterov momentum; with Muon, the default is " GW_MUON_OUTER_MOMENTUM, .below_most = true},

    {KEY(exchange.codec), GW_KEY_CHOICE, 0, 0, "int8", "how gradients travel", gw_job_codec_names},
    {KEY(exchange.ratio), GW_KEY_NUMBER, GW_LEAST_RATIO, 1, "0.1", "topk: the share of values that is sent"},
    {KEY_AS("exchange.bucket", exchange.bucket_bytes), GW_KEY_BYTES, GW_LEAST_BUCKET_BYTES, 0x1p40,
     NULL, "fp32 bytes that leave together (default: 25 MiB, or less for a small model)"},
    {KEY(exchange.in_flight), GW_KEY_INTEGER, 1, 1024, "2", "buckets being sent at once"},
    {KEY(exchange.connections), GW_KEY_INTEGER, 1, 16, NULL,
     "from a worker to each server (default: by the measured rate)"},
    {KEY_AS("exchange.timeout", exchange.timeout_ms), GW_KEY_DURATION, 1000, 7 * 864e5, "30s",
     "how long a step or a transfer may make no progress"},
    {KEY_AS("exchange.min_rate", exchange.least_rate), GW_KEY_BYTES, 1024, 0x1p40, "32KiB",
     "bytes a second; a transfer of the model or the data may take 45 s and its size at this rate"},

    {KEY(workers.min), GW_KEY_INTEGER, 1, GW_SLOT_LIMIT, "1", "workers that the job waits for"},
    {KEY(workers.attempts), GW_KEY_INTEGER, 1, 1000, "3",
     "the job fails once this many workers were lost with the same slot of the same step; with local steps, the default is 10"},

    {KEY(checkpoint.every), GW_KEY_INTEGER, 0, 1e10, "1000",
     "steps between checkpoints; 0 for only the last"},
    {KEY_AS("checkpoint.interval", checkpoint.interval_ms), GW_KEY_DURATION, 0, 365 * 864e5, "5m",
     "time between checkpoints, if the steps take longer; 0 to go by steps alone"},
    {KEY(checkpoint.keep), GW_KEY_INTEGER, 1, 1e6, "2", "how many of the newest stay"},
};
// clang-format on

const size_t gw_key_count = GW_COUNT(gw_keys);
_Static_assert(GW_COUNT(gw_keys) <= GW_SETTING_LIMIT, "raise GW_SETTING_LIMIT");

const gw_key *gw_key_find(const char *name) {
    for (size_t i = 0; i < gw_key_count; i++)
        if (strcmp(gw_keys[i].name, name) == 0)
            return &gw_keys[i];
    return NULL;
}

static bool is_in_section(const gw_key *key, const char *section, size_t length) {
    return strncmp(key->name, section, length) == 0 && key->name[length] == '.';
}

bool gw_key_is_section(const char *name) {
    for (size_t i = 0; i < gw_key_count; i++)
        if (is_in_section(&gw_keys[i], name, strlen(name)))
            return true;
    return false;
}

static const char *last_part(const char *name) {
    const char *dot = strrchr(name, '.');
    return dot ? dot + 1 : name;
}

/* Looks for a typo within the right section, or else the right word in the wrong section. */
static const char *nearest_key(const char *name, size_t section_length) {
    static const char *const elsewhere[][2] = {
        {"learning_rate", "optimizer.lr"},
        {"batch_size", "train.batch"},
        {"warmup_steps", "optimizer.warmup"},
        {"sync_every", "train.local_steps"},
        {"n_layer", "model.layers"},
        {"n_head", "model.heads"},
        {"n_embd", "model.width"},
        {"block_size", "model.context"},
        {"vocab_size", "model.vocab"},
    };
    for (size_t i = 0; i < GW_COUNT(elsewhere); i++)
        if (strcmp(last_part(name), elsewhere[i][0]) == 0)
            return elsewhere[i][1];
    for (int anywhere = 0; anywhere < 2; anywhere++) {
        gw_suggestion suggestion = {.typed = last_part(name)};
        const char *best = NULL;
        for (const gw_key *key = gw_keys; key < gw_keys + gw_key_count; key++) {
            if (anywhere || is_in_section(key, name, section_length))
                gw_suggestion_consider(&suggestion, last_part(key->name));
            best = suggestion.best == last_part(key->name) ? key->name : best;
        }
        if (best)
            return best;
    }
    return NULL;
}

gw_status gw_key_unknown(const char *name, gw_error *error) {
    static const char *const sections[] = {"model", "data",     "train",   "optimizer",
                                           "outer", "exchange", "workers", "checkpoint"};
    size_t section_length = strcspn(name, ".");
    char typed[64];
    gw_format(typed, sizeof typed, "%.*s", (int)section_length, name);
    gw_suggestion section = {.typed = typed};
    for (size_t i = 0; i < GW_COUNT(sections); i++)
        gw_suggestion_consider(&section, sections[i]);
    const char *meant =
        !name[section_length] && section.best ? section.best : nearest_key(name, section_length);
    gw_error_set(error, GW_INVALID, "unknown key '%.100s'", name);
    if (meant)
        gw_append(error->message, sizeof error->message, "; did you mean '%s'?", meant);
    else
        gw_append(error->message, sizeof error->message,
                  "; `gradwire train --help` lists the keys");
    return GW_INVALID;
}
