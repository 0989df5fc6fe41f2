/* Knows the formats that are given as data by mistake, by their first bytes. */
#pragma once

#include "worker/data/token_format.h"

/* Refuses a file that is in one of them, by what it is. `looks_like_text` rules out the binary
 * ones. Bare tokens match a signature by chance in fewer than one file in a billion. */
gw_status gw_signatures_check(const gw_token_file_head *head, bool looks_like_text,
                              gw_error *error);
