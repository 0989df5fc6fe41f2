/* Finds out whether TLS is why a connection never came up. gRPC says little more than that it was
 * closed, so this makes a handshake of its own, on a thread of its own, and sends no request.
 * Owned by the loop's thread. */
#pragma once

#include "common/rpc/loop.h"
#include "common/rpc/security.h"

typedef struct gw_diagnosis gw_diagnosis;

/* `finished` is posted to the loop within seconds, and `tls` (or NULL) must last until then.
 * Returns NULL if no thread could be started. */
gw_diagnosis *gw_diagnosis_begin(gw_loop *loop, gw_credentials *tls, const gw_address *address,
                                 gw_task *finished);

/* Makes the diagnosis finish without waiting for the peer. Takes NULL. */
void gw_diagnosis_cancel(gw_diagnosis *diagnosis);

/* Frees a finished diagnosis, and replaces `why` if it has found a mismatch. */
void gw_diagnosis_end(gw_diagnosis *diagnosis, gw_error *why);
