/* An elastic program's description of itself, which coordinator.proto defines. Any of these takes
 * NULL, for a program or a checkpoint that has none. */
#pragma once

#include <jansson.h>

#include "common/identity/change.h"

/* Refuses one that is too large, or that could not be compared or stored. */
gw_status gw_description_check(const Gw__Description *description, gw_error *error);

/* `rerun` is NULL for a program that joins workers which are running. */
void gw_change_compare_descriptions(gw_change *change, const Gw__Description *then,
                                    const Gw__Description *now, const gw_rerun *rerun);

/* If a program has joined with another start than the job's, the job's start says nothing about its
 * programs. Gives a copy of `job` without those traits, for gw_wire_free; or else NULL. */
gw_status gw_description_forget_start(const Gw__Description *job, const Gw__Description *joined,
                                      Gw__Description **rest, gw_error *error);

/* As checkpoint.json holds it. Free the results with json_decref and gw_wire_free. */
gw_status gw_description_to_json(const Gw__Description *description, json_t **json,
                                 gw_error *error);
gw_status gw_description_from_json(const json_t *json, Gw__Description **description,
                                   gw_error *error);
