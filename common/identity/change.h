/* How a job differs from an earlier run under its name, and what follows from that. */
#pragma once

#include "common/settings/setting_list.h"

/* From the least to the most serious. */
typedef enum gw_change_kind {
    GW_CHANGE_NONE,
    GW_CHANGE_ROUNDING, /* the same training, but other bits */
    GW_CHANGE_TRAINING, /* a checkpoint can be continued across it, if the user asks for that */
    GW_CHANGE_MODEL     /* no checkpoint can be continued across it */
} gw_change_kind;

/* The first of the most serious differences. Start with zeros. */
typedef struct gw_change {
    gw_change_kind kind;
    char text[240];
    char name[96], then[64], now[64]; /* only if it is a difference between two values */
} gw_change;

/* Each of these leaves `change` as it is, unless the new difference is more serious. `heading`
 * says what follows from the two values, or is NULL. */
void gw_change_note(gw_change *change, gw_change_kind kind, const char *format, ...) GW_PRINTF(3);
void gw_change_compare(gw_change *change, gw_change_kind kind, const char *heading,
                       const char *name, const char *then, const char *now);

/* Looks at the keys that bear on the result, except for the number of steps and the paths. */
void gw_change_compare_settings(gw_change *change, const gw_settings *then, const gw_settings *now);

/* A job cannot end before its checkpoint. `steps` is 0 if it is not known yet. */
void gw_change_compare_steps(gw_change *change, uint64_t checkpoint_step, uint64_t steps);

gw_status gw_on_change_parse(const char *text, Gw__OnChange *on_change, gw_error *error);

typedef struct gw_rerun {
    const char *job;
    bool is_program;
    Gw__OnChange on_change;
    bool is_finished; /* the earlier run has left no step to train */
} gw_rerun;

/* Fails with the difference and the ways forward, unless the job may go on or start anew. */
gw_status gw_change_decide(const gw_change *change, gw_rerun rerun, bool *restarts,
                           gw_error *error);
