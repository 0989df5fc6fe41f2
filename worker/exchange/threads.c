#include "worker/exchange/threads.h"

#include "common/base/memory.h"

gw_status gw_codec_threads_start(gw_codec_threads *threads, uint32_t count, bool has_device,
                                 gw_error *error) {
    GW_TRY(GW_NEW(threads->lanes, count, error));
    for (; threads->count < count; threads->count++)
        GW_TRY(gw_lane_create("gw-codec", &threads->lanes[threads->count], error));
    if (!has_device)
        return GW_OK;
    return gw_lane_create("gw-encode", &threads->device_encoder, error);
}

void gw_codec_threads_stop(gw_codec_threads *threads) {
    gw_lane_destroy(threads->device_encoder); /* first, since it gives work to the others */
    for (uint32_t i = 0; i < threads->count; i++)
        gw_lane_destroy(threads->lanes[i]);
    free(threads->lanes);
}

static gw_lane *next_lane(gw_codec_threads *threads) {
    threads->next = (threads->next + 1) % threads->count;
    return threads->lanes[threads->next];
}

gw_lane *gw_codec_threads_encoder(gw_codec_threads *threads) {
    return threads->device_encoder ? threads->device_encoder : next_lane(threads);
}

gw_lane *gw_codec_threads_decoder(gw_codec_threads *threads) {
    return threads->count == 1 && !threads->device_encoder ? NULL : next_lane(threads);
}
