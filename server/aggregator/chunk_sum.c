#include "server/aggregator/chunk_sum.h"

/* Spans stand in backward order, so the first fault seen is the one to report. */
static void note_non_finite(gw_chunk_sum *sum, uint32_t slot, uint32_t tensor) {
    if (!sum->is_finite)
        return;
    sum->is_finite = false;
    sum->origin = (Gw__NonFinite)GW__NON_FINITE__INIT;
    sum->origin.slot = slot;
    sum->origin.tensor = tensor;
}

/* A slot without tokens may hold anything (0 / 0, say), so its payload is never read. */
static void add_nothing(const gw_run *run, const gw_term *term) {
    for (size_t i = 0; i < run->count; i++)
        run->values[i] = term->first ? 0 : run->values[i] / term->divisor;
}

void gw_chunk_sum_add(gw_chunk_sum *sum, const gw_layout *layout, uint64_t seed,
                      const gw_contribution *contribution) {
    const gw_chunk *chunk = &layout->chunks[contribution->chunk];
    bool divides = contribution->last && contribution->total_weight > 0;
    gw_term term = {.weight = contribution->is_weighted ? 1 : (float)contribution->weight,
                    .divisor = divides ? (float)contribution->total_weight : 1,
                    .first = contribution->first};
    sum->is_finite |= contribution->first;

    gw_reader payload = contribution->payload;
    float *values = sum->values;
    uint8_t *result = sum->result;
    for (const gw_span *span = chunk->spans; span < chunk->spans + chunk->span_count; span++) {
        gw_run run = gw_span_run(
            span, values, gw_rounding_key(seed, contribution->step, GW_RESULT_SLOT, span->tensor));
        if (contribution->weight == 0)
            add_nothing(&run, &term);
        else if (!gw_codec_add(chunk->coding, &payload, &run, &term))
            note_non_finite(sum, contribution->slot, span->tensor);
        if (contribution->last && layout->codec != GW_CODEC_NONE &&
            !gw_codec_encode(chunk->result_coding, &run, result))
            note_non_finite(sum, GW_RESULT_SLOT, span->tensor);
        values += span->count;
        result += gw_codec_bytes(chunk->result_coding, span->count);
    }
}
