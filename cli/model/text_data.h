/* Raw text as the data of a model that has a tokenizer. */
#pragma once

#include "common/settings/settings.h"

/* If data.path holds text and Python is available, tokenizes it with the tokenizer of model.from,
 * and sets data.path to the result. `scratch` then names a directory, which the caller removes. */
gw_status gw_text_data_tokenize(gw_settings *settings, gw_path *scratch, gw_error *error);
