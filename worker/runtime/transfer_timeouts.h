/* The timeouts that a job's settings give its transfers. */
#pragma once

#include "common/artifact/artifact.h"
#include "common/settings/settings.h"

static inline gw_transfer_timeouts gw_job_transfer_timeouts(const gw_settings *settings) {
    gw_transfer_timeouts timeouts = GW_TRANSFER_TIMEOUTS_INIT;
    timeouts.stall_ms = settings->exchange.timeout_ms;
    timeouts.least_bytes_per_second = settings->exchange.least_rate;
    return timeouts;
}
