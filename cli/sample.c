#include <strings.h>

#include "cli/model/local_model.h"
#include "cli/model/sampler.h"
#include "cli/model/transcript.h"
#include "cli/output.h"
#include "common/base/log.h"
#include "common/base/memory.h"
#include "worker/model/generator.h"

#define BYTE_VOCAB 256

typedef struct sampling {
    const char *prompt, *format;
    uint64_t wanted_count;
    gw_sampler sampler;

    gw_local_model model;
    gw_transcript transcript;
    gw_generator *generator;
    uint32_t positions, cached_count;
    float *logits, *scratch; /* [vocab] */
    bool *is_end;            /* [vocab] */
} sampling;

/* A prompt of numbers alone means ids, with or without Python. */
static gw_status choose_spelling(const sampling *work, gw_spelling *spelling, gw_error *error) {
    const gw_pretrained *origin = &work->model.inputs.origin;
    bool is_text = work->format ? strcasecmp(work->format, "text") == 0
                   : origin->has_tokenizer
                       ? gw_python_is_available() && !gw_prompt_is_ids(work->prompt)
                       : origin->shape.vocab == BYTE_VOCAB;
    if (work->format && !is_text && strcasecmp(work->format, "ids") != 0)
        return gw_fail(error, GW_INVALID, "--format: '%s' is not one of: text, ids", work->format);
    if (is_text && origin->has_tokenizer && !gw_python_is_available())
        return gw_fail(
            error, GW_INVALID,
            "--format: the model has a tokenizer of its own, so its tokens are not "
            "bytes: use the gradwire command of the Python package, or give the ids that "
            "the tokenizer makes of the prompt");
    *spelling = !is_text                ? GW_SPELLING_IDS
                : origin->has_tokenizer ? GW_SPELLING_TOKENIZER
                                        : GW_SPELLING_BYTES;
    return GW_OK;
}

static gw_status prepare(sampling *work, gw_error *error) {
    gw_local_model *model = &work->model;
    uint32_t vocab = model->inputs.parameters.shape.vocab, context = model->inputs.context;
    work->transcript = (gw_transcript){.directory = model->inputs.origin.files.directory.text,
                                       .prompt = work->prompt};
    GW_TRY(choose_spelling(work, &work->transcript.spelling, error));
    if (gw_transcript_begin(&work->transcript, vocab, work->wanted_count, error) != GW_OK)
        return gw_fail_within(error, "--prompt");
    size_t prompt_count = work->transcript.prompt_count;
    if (prompt_count > context)
        gw_log(GW_LOG_WARN, "the model sees only the last %u of the prompt's %zu tokens", context,
               prompt_count);
    GW_TRY(GW_NEW(work->logits, vocab, error));
    GW_TRY(GW_NEW(work->scratch, vocab, error));
    GW_TRY(GW_NEW(work->is_end, vocab, error));
    GW_TRY(gw_pretrained_mark_ends(&model->inputs.origin, work->is_end, error));
    GW_TRY(gw_local_model_load(model, error));
    work->positions = (uint32_t)GW_MIN(context, prompt_count + work->wanted_count);
    return gw_generator_create(model->device, &model->inputs.parameters, model->weights,
                               gw_local_product_weights(model), work->positions, &work->generator,
                               error);
}

static void release(sampling *work) {
    gw_generator_destroy(work->generator);
    gw_transcript_free(&work->transcript);
    free(work->logits);
    free(work->scratch);
    free(work->is_end);
    gw_local_model_close(&work->model);
}

/* Cached keys depend on their positions, so a full context cannot slide. It starts again from its
 * newer half, which at most doubles the work. */
static gw_status predict(sampling *work, gw_error *error) {
    const gw_transcript *transcript = &work->transcript;
    uint32_t count =
        work->cached_count == 0 ? (uint32_t)GW_MIN(transcript->count, work->positions) : 1;
    if (work->cached_count == work->positions) {
        gw_generator_reset(work->generator);
        work->cached_count = 0;
        count = GW_DIVIDE_UP(work->positions, 2);
    }
    work->cached_count += count;
    return gw_generator_extend(work->generator, transcript->tokens + transcript->count - count,
                               count, work->logits, error);
}

/* Shows the tokens on `out` as they come. */
static gw_status generate(sampling *work, FILE *out, gw_error *error) {
    gw_transcript *transcript = &work->transcript;
    for (uint64_t draw = 0; draw < work->wanted_count && !ferror(out); draw++) {
        uint32_t token;
        GW_TRY(predict(work, error));
        GW_TRY(gw_sampler_choose(&work->sampler, draw, work->logits,
                                 work->model.inputs.parameters.shape.vocab, work->scratch, &token,
                                 error));
        transcript->tokens[transcript->count++] = token;
        if (work->is_end[token])
            return gw_transcript_show(transcript, GW_ENDING_TOKEN, out, error);
        GW_TRY(gw_transcript_show(transcript, GW_ENDING_NOT_YET, out, error));
    }
    return gw_transcript_show(transcript, GW_ENDING_CUT, out, error);
}

static gw_status print_as_json(sampling *work, gw_error *error) {
    char *text = NULL;
    size_t size;
    FILE *memory = open_memstream(&text, &size);
    gw_status status = memory ? generate(work, memory, error) : GW_OK;
    if ((!memory || fclose(memory) != 0) && status == GW_OK)
        status = gw_fail(error, GW_EXHAUSTED, "out of memory: could not keep the text");
    if (status == GW_OK) {
        const gw_transcript *transcript = &work->transcript;
        json_t *tokens = json_array();
        for (size_t i = transcript->prompt_count; i < transcript->count; i++)
            json_array_append_new(tokens, json_integer(transcript->tokens[i]));
        bool has_ended = work->is_end[transcript->tokens[transcript->count - 1]];
        gw_print_json(json_pack("{s:s, s:o, s:s}", "text", text, "tokens", tokens, "stop",
                                has_ended ? "eos" : "length"));
    }
    free(text);
    return status;
}

static gw_status run(gw_invocation *invocation, gw_error *error) {
    gw_local_options options = {0};
    sampling work = {.wanted_count = 200, .sampler.temperature = 1};
    const gw_flag flags[] = {
        GW_LOCAL_MODEL_FLAGS(options),
        {"--prompt", "TEXT", GW_FLAG_TEXT, &work.prompt, "what to continue: text, or token ids",
         .required = true},
        {"--tokens", "N", GW_FLAG_COUNT, &work.wanted_count, "the most to add (default: 200)", 1,
         1 << 24},
        {"--temperature", "T", GW_FLAG_NUMBER, &work.sampler.temperature,
         "divides the logits; 0 takes the likeliest token (default: 1)", 0, 1e6},
        {"--top-k", "K", GW_FLAG_COUNT, &work.sampler.top_k,
         "choose among the K likeliest tokens (default: 0, for all)", 0, 1 << 22},
        {"--seed", "N", GW_FLAG_COUNT, &work.sampler.seed, "for the choices (default: 0)", 0,
         0x1p64},
        {"--format", "F", GW_FLAG_TEXT, &work.format,
         "text or ids (default: text for a model of 256 tokens, or for words and a tokenizer)"},
        {0}};
    GW_TRY(gw_flags_parse(invocation, flags, error));
    gw_status status = gw_local_model_open(&work.model, &options, error);
    if (status == GW_OK)
        status = prepare(&work, error);
    if (status == GW_OK)
        status = invocation->json ? print_as_json(&work, error) : generate(&work, stdout, error);
    if (!invocation->json && work.transcript.shown_count > 0)
        putchar('\n');
    release(&work);
    return status;
}

const gw_command gw_sample_command = {"sample", "Continue a prompt with a model", GW_COMMAND_LOCAL,
                                      .run = run};
