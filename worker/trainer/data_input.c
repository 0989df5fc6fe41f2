/* The data that a job trains and validates on. */
#include "worker/trainer/inputs.h"

gw_status gw_inputs_open_data(gw_inputs *inputs, const gw_settings *settings, gw_error *error) {
    GW_TRY(gw_file_set_of_one(&inputs->training_files, settings->data.path.text, error));
    if (settings->data.validation.path.text[0])
        GW_TRY(gw_file_set_of_one(&inputs->validation_files, settings->data.validation.path.text,
                                  error));

    const gw_validation *held_out = &settings->data.validation;
    gw_corpus_request request = {.path = settings->data.path.text,
                                 .is_text = gw_settings_origin(settings, "data.format") != NULL,
                                 .to = 1 - held_out->fraction,
                                 .context = inputs->context,
                                 .vocab = inputs->parameters.shape.vocab};
    if (gw_corpus_open(&inputs->training, &request, &inputs->data_digest, error) != GW_OK)
        return gw_settings_blame(settings, "data.path", error);
    if (held_out->path.text[0])
        request.path = held_out->path.text;
    else if (held_out->fraction > 0)
        request.from = request.to;
    else
        return GW_OK;
    request.to = 1;
    if (gw_corpus_open(&inputs->validation, &request, &inputs->data_digest, error) != GW_OK)
        return gw_settings_blame(settings, "data.validation", error);
    return GW_OK;
}
