#include "worker/exchange/decoder.h"

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/base/trace.h"
#include "common/wire/digest.h"

typedef struct gw_decoding {
    gw_result_decoder *decoder;
    gw_task task;
    Gw__Result result; /* with only the step, the chunk and `non_finite` */
    Gw__NonFinite non_finite;
    const gw_chunk *chunk;
    gw_message *message;
    gw_reader payload;
    bool is_written;
    uint64_t digest;
    struct gw_decoding *next_spare;
    gw_run runs[];
} decoding;

static void decode(decoding *job) {
    gw_staging *staging = job->decoder->exchange->caller.staging;
    int64_t began_us = gw_trace_now_us();
    job->digest = gw_digest(job->payload, job->result.chunk);
    if (job->is_written)
        staging->decode(staging, job->chunk->result_coding, &job->payload, job->runs,
                        job->chunk->span_count);
    GW_TRACE("decode", began_us, job->result.step, "chunk", job->result.chunk);
}

static void finish(void *context) {
    decoding *job = context;
    gw_result_decoder *decoder = job->decoder;
    gw_exchange *exchange = decoder->exchange;
    gw_message_release(job->message);
    job->next_spare = decoder->spares;
    decoder->spares = job;
    bool has_advanced = --decoder->busy == 0;
    gw_monitor_enter(&exchange->monitor);
    exchange->buffers_out--;
    if (!decoder->is_cut) {
        exchange->progress++;
        gw_link_monitor_moved(&exchange->plan.link_monitor);
        has_advanced =
            gw_participant_stored(&exchange->plan.participant, &job->result, job->digest);
        gw_meter_result(&exchange->meter, job->chunk, has_advanced, gw_now_us());
    }
    if (has_advanced)
        gw_monitor_notify(&exchange->monitor);
    gw_monitor_leave(&exchange->monitor);
    if (has_advanced)
        decoder->advanced(exchange);
}

static void decode_on_lane(void *context) {
    decoding *job = context;
    decode(job);
    job->task.run = finish;
    gw_loop_post(job->decoder->exchange->loop, &job->task);
}

gw_status gw_result_decoder_take(gw_result_decoder *decoder, const Gw__Result *result,
                                 gw_reader payload, gw_message *message, gw_error *error) {
    gw_exchange *exchange = decoder->exchange;
    gw_participant *participant = &exchange->plan.participant;
    const gw_layout *layout = &participant->layout;
    decoding *job = decoder->spares;
    if (job) {
        decoder->spares = job->next_spare;
    } else if (!(job = gw_allocate_aligned(sizeof *job + layout->most_chunk_spans * sizeof(gw_run),
                                           error))) {
        gw_message_release(message);
        return GW_EXHAUSTED;
    }
    *job = (decoding){decoder,
                      {decode_on_lane, job},
                      {.step = result->step, .chunk = result->chunk},
                      .chunk = &layout->chunks[result->chunk],
                      .message = message,
                      .payload = payload};
    if (result->non_finite) {
        job->non_finite = gw_non_finite_copy(result->non_finite);
        job->result.non_finite = &job->non_finite;
    }
    decoder->busy++;
    gw_monitor_enter(&exchange->monitor);
    exchange->buffers_out++;
    job->is_written = gw_participant_take_result(participant, result->chunk);
    gw_exchange_average_runs(exchange, job->chunk, job->runs);
    gw_monitor_leave(&exchange->monitor);
    gw_lane *lane = gw_codec_threads_decoder(&exchange->codec_threads);
    if (lane) {
        gw_lane_post(lane, &job->task);
    } else {
        decode(job);
        finish(job);
    }
    return GW_OK;
}

void gw_result_decoder_free(gw_result_decoder *decoder) {
    for (decoding *spare; (spare = decoder->spares); free(spare))
        decoder->spares = spare->next_spare;
}
