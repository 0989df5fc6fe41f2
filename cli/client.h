/* What the commands that talk to a coordinator about a job share. */
#pragma once

#include "cli/command.h"
#include "common/settings/settings.h"

/* Reads a job file, applies each "section.key=value", and checks the job's model and data. */
gw_status gw_client_read_job(const char *path, const gw_texts *overrides, gw_settings *settings,
                             gw_error *error);
void gw_client_print_keys(void);

/* Each of these replaces `*status`, which starts as NULL, with the latest that it heard. Free it
 * with gw_wire_free. */
gw_status gw_client_submit(const gw_address *coordinator, const gw_settings *settings,
                           Gw__JobStatus **status, gw_error *error);
gw_status gw_client_get(const gw_address *coordinator, const char *name, Gw__JobStatus **status,
                        gw_error *error);

/* Submits, and shows the job's progress until it has ended, or until `check`, which may be NULL,
 * fails. */
gw_status gw_client_submit_and_follow(const gw_invocation *invocation, const gw_settings *settings,
                                      gw_status (*check)(gw_error *error), Gw__JobStatus **status,
                                      gw_error *error);

void gw_client_print(const gw_invocation *invocation, const Gw__JobStatus *status);

/* Prints an ended job's result, and fails if the job did. */
gw_status gw_client_conclude(gw_invocation *invocation, const Gw__JobStatus *status,
                             gw_error *error);
