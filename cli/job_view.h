/* Shows a job's status: as JSON, as a summary, or as progress while it runs. */
#pragma once

#include "cli/bar.h"
#include "cli/output.h"
#include "common/wire/protocol.h"

json_t *gw_job_json(const Gw__JobStatus *status);
void gw_job_print_summary(const Gw__JobStatus *status);

/* On stderr: a bar on a terminal, and plain lines elsewhere. Start it with only `json` set. */
typedef struct gw_progress_view {
    bool json; /* also print each logged step and validation on stdout */
    gw_bar bar;
    uint64_t statuses_shown, logged_step, validated_step, notices_shown;
    bool said_resumed;
    char waiting_for[256];
} gw_progress_view;

void gw_progress_show(gw_progress_view *view, const Gw__JobStatus *status);
