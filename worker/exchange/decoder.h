/* Hashes one plan's results and decodes them into the averages, on the codec's threads. Owned by
 * the loop's thread. */
#pragma once

#include "worker/exchange/exchange.h"

/* Starts as zeros, apart from the first two fields. */
typedef struct gw_result_decoder {
    gw_exchange *exchange;
    /* Called when that has completed a bucket, and when a decoder that is cut has become idle. */
    void (*advanced)(gw_exchange *exchange);

    struct gw_decoding *spares;
    uint32_t busy; /* results that are being decoded; they use the layout and the staging */
    bool is_cut;   /* the plan has ended, so those no longer count */
} gw_result_decoder;

/* For a result that the participant wants. Takes ownership of the message, even on failure. */
gw_status gw_result_decoder_take(gw_result_decoder *decoder, const Gw__Result *result,
                                 gw_reader payload, gw_message *message, gw_error *error);

/* Once it is no longer busy. */
void gw_result_decoder_free(gw_result_decoder *decoder);
