/* The data that a job trains and validates on. */
#include "worker/data/shards.h"
#include "worker/trainer/inputs.h"

/* With more tokens than bytes, a byte and the token of its number are not the same thing. */
static gw_status check_alike(const gw_corpus *training, const gw_corpus *validation,
                             gw_error *error) {
    if (training->vocab <= UINT8_MAX + 1 ||
        (training->format == GW_TOKENS_TEXT) == (validation->format == GW_TOKENS_TEXT))
        return GW_OK;
    return gw_fail(error, GW_INVALID,
                   "%s is in the format %s, but data.path is in %s: tokenize both, or neither",
                   validation->path.text, gw_token_format_name(validation->format),
                   gw_token_format_name(training->format));
}

gw_status gw_inputs_open_data(gw_inputs *inputs, const gw_settings *settings, gw_error *error) {
    const gw_validation *held_out = &settings->data.validation;
    uint64_t *digest = inputs->wants_digest ? &inputs->data_digest : NULL;
    if (held_out->path.text[0] &&
        gw_shards_find_within(inputs->validation_roots, held_out->path.text, NULL,
                              &inputs->validation_files, error) != GW_OK)
        return gw_settings_prefix_origin(settings, "data.validation", error);
    gw_corpus_request request = {.path = settings->data.path.text,
                                 .files = &inputs->training_files,
                                 .format = gw_settings_origin(settings, "data.format")
                                               ? (gw_token_format)settings->data.format
                                               : GW_TOKENS_DETECT,
                                 .needs_tokenizer = inputs->origin.has_tokenizer,
                                 .to = 1 - held_out->fraction,
                                 .context = inputs->context,
                                 .vocab = inputs->parameters.shape.vocab};
    if (gw_shards_find_within(inputs->training_roots, request.path, &inputs->validation_files,
                              &inputs->training_files, error) ||
        gw_corpus_open(&inputs->training, &request, digest, error))
        return gw_settings_prefix_origin(settings, "data.path", error);
    if (held_out->path.text[0]) {
        request.path = held_out->path.text;
        request.files = &inputs->validation_files;
    } else if (held_out->fraction > 0) {
        request.sibling = &inputs->training;
        request.from = request.to;
    } else {
        return GW_OK;
    }
    request.to = 1;
    if (gw_corpus_open(&inputs->validation, &request, digest, error) ||
        check_alike(&inputs->training, &inputs->validation, error))
        return gw_settings_prefix_origin(settings, "data.validation", error);
    return GW_OK;
}
