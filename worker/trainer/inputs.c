#include "worker/trainer/inputs.h"

void gw_inputs_close(gw_inputs *inputs) {
    gw_corpus_close(&inputs->validation);
    gw_corpus_close(&inputs->training);
    gw_file_set_free(&inputs->training_files);
    gw_file_set_free(&inputs->validation_files);
    gw_parameters_free(&inputs->parameters);
    gw_pretrained_close(&inputs->origin);
}
