/* A daemon's /metrics, /healthz and /readyz, served on a thread of their own. */
#pragma once

#include "common/metrics/subject.h"

typedef struct gw_http gw_http;

/* Listens on `*address`, and rewrites it with the numeric host and the port that it got. */
gw_status gw_http_open(gw_address *address, const char *role_name, gw_http **http, gw_error *error);

/* Without a subject, the process is alive but not ready. Once this has returned, the previous
 * subject is no longer used. Both functions take a NULL `http`. */
void gw_http_set_subject(gw_http *http, const gw_subject *subject);
void gw_http_close(gw_http *http);
