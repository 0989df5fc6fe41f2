/* What a job will take, by the trainer's own arithmetic and without running it. */
#pragma once

#include "worker/trainer/inputs.h"

/* Prints the forecast on stdout. `inputs` may lack the data. Fails for a job that no worker could
 * run. */
gw_status gw_forecast_print(const gw_settings *settings, const gw_inputs *inputs, bool as_json,
                            gw_error *error);
