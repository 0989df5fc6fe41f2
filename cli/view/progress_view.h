/* Shows a job while it runs, on stderr: a bar on a terminal, and plain lines elsewhere. */
#pragma once

#include "cli/view/bar.h"
#include "common/wire/protocol.h"

/* Start it with only the first two fields set. */
typedef struct gw_progress_view {
    bool json;       /* also print each logged step and validation on stdout */
    bool has_no_bar; /* even on a terminal, since another program writes there too */
    gw_bar bar;
    bool has_begun, said_resumed, is_paused;
    uint64_t step, fallen_step; /* the job's latest, and where it last fell back to */
    uint64_t logged_step, validated_step, notices_shown;
    uint64_t begun_event, ended_event; /* the numbers of the last that were shown */
    char waiting_for[256];
} gw_progress_view;

void gw_progress_show(gw_progress_view *view, const Gw__JobStatus *status);
