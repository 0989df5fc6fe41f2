/* The timeouts that a job's settings give its transfers. */
#pragma once

#include "common/artifact/artifact.h"
#include "common/settings/settings.h"

static inline gw_patience gw_job_patience(const gw_settings *settings) {
    gw_patience patience = GW_PATIENCE_INIT;
    patience.still_ms = settings->exchange.timeout_ms;
    patience.least_bytes_per_second = settings->exchange.least_rate;
    return patience;
}
