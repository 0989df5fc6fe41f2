#include "common/manifest/layout.h"

#include "common/base/memory.h"

/* Walks the tensors from the last to the first. */
typedef struct cursor {
    const uint64_t *tensor_values;
    size_t tensors_left;
    uint64_t offset;
    gw_span *next_span;
} cursor;

static bool has_values_left(cursor *at) {
    while (at->tensors_left > 0 && at->offset == at->tensor_values[at->tensors_left - 1]) {
        at->tensors_left--;
        at->offset = 0;
    }
    return at->tensors_left > 0;
}

static bool fill_chunk(gw_layout *layout, const gw_cuts *cuts, gw_chunk *chunk, cursor *at) {
    chunk->spans = at->next_span;
    for (uint32_t wanted = chunk->values; wanted > 0; chunk->span_count++) {
        if (!has_values_left(at) || at->offset % GW_BLOCK_VALUES != 0)
            return false;
        uint32_t tensor = (uint32_t)at->tensors_left - 1;
        if (chunk->span_count > 0 && chunk->coding.codec != gw_cuts_coding(cuts, tensor).codec)
            return false;
        chunk->coding = gw_cuts_coding(cuts, tensor);
        chunk->result_coding = gw_coding_of_mean(chunk->coding, cuts->slots);
        uint32_t count = (uint32_t)GW_MIN(wanted, at->tensor_values[tensor] - at->offset);
        *at->next_span++ = (gw_span){tensor, count, at->offset};
        chunk->bytes += (uint32_t)gw_codec_bytes(chunk->coding, count);
        chunk->result_bytes += (uint32_t)gw_codec_bytes(chunk->result_coding, count);
        at->offset += count;
        wanted -= count;

        gw_range *buckets = &layout->tensor_buckets[tensor];
        if (buckets->count == 0)
            buckets->first = chunk->bucket;
        if (buckets->first + buckets->count == chunk->bucket) {
            buckets->count++;
            layout->buckets[chunk->bucket].tensor_count++;
        }
    }
    layout->most_chunk_bytes =
        GW_MAX(layout->most_chunk_bytes, GW_MAX(chunk->bytes, chunk->result_bytes));
    layout->most_chunk_spans = GW_MAX(layout->most_chunk_spans, chunk->span_count);
    return true;
}

static bool fill(gw_layout *layout, const gw_cuts *cuts) {
    cursor at = {cuts->tensor_values, cuts->tensor_count, 0, layout->spans};
    uint32_t index = 0;
    for (uint32_t bucket = 0; bucket < layout->bucket_count; bucket++) {
        uint32_t count = cuts->bucket_chunks[bucket];
        if (count == 0 || count > layout->chunk_count - index)
            return false;
        layout->buckets[bucket].chunks = (gw_range){index, count};
        for (; count > 0; count--, index++) {
            gw_chunk *chunk = &layout->chunks[index];
            *chunk = (gw_chunk){.values = cuts->chunk_values[index],
                                .bucket = bucket,
                                .server = cuts->chunk_servers[index]};
            chunk->offset = index ? chunk[-1].offset + chunk[-1].bytes : 0;
            if (chunk->values == 0 || chunk->values > GW_CHUNK_VALUE_LIMIT ||
                chunk->server >= layout->server_count || !fill_chunk(layout, cuts, chunk, &at))
                return false;
        }
    }
    for (size_t i = 0; i < cuts->tensor_count; i++)
        layout->tensor_offsets[i + 1] =
            layout->tensor_offsets[i] + GW_ROUND_UP(cuts->tensor_values[i], GW_BLOCK_VALUES);
    return index == layout->chunk_count && !has_values_left(&at);
}

gw_status gw_layout_init(gw_layout *layout, const gw_cuts *cuts, gw_error *error) {
    *layout = (gw_layout){0};
    if ((unsigned)cuts->coding.codec >= GW_JOB_CODEC_COUNT)
        return gw_fail(error, GW_INVALID, "the plan's codec, number %d, is unknown here",
                       (int)cuts->coding.codec);
    if (cuts->coding.codec == GW_CODEC_TOPK &&
        (cuts->coding.kept == 0 || cuts->coding.kept > GW_BLOCK_VALUES || cuts->slots == 0))
        return gw_fail(error, GW_INVALID, "the plan has topk keep %u of %d values",
                       cuts->coding.kept, GW_BLOCK_VALUES);
    if (cuts->tensor_count > GW_TENSOR_LIMIT || cuts->chunk_count > GW_CHUNK_LIMIT ||
        cuts->bucket_count == 0 || cuts->bucket_count > cuts->chunk_count ||
        cuts->server_count > GW_SERVER_LIMIT)
        return gw_fail(error, GW_INVALID, "the plan is empty or beyond the limits");
    *layout = (gw_layout){.codec = cuts->coding.codec,
                          .tensor_count = (uint32_t)cuts->tensor_count,
                          .chunk_count = (uint32_t)cuts->chunk_count,
                          .bucket_count = (uint32_t)cuts->bucket_count,
                          .server_count = (uint32_t)cuts->server_count};
    gw_status status = GW_OK;
    if (GW_NEW(layout->tensor_buckets, cuts->tensor_count, error) ||
        GW_NEW(layout->tensor_offsets, cuts->tensor_count + 1, error) ||
        GW_NEW(layout->buckets, cuts->bucket_count, error) ||
        GW_NEW(layout->chunks, cuts->chunk_count, error) ||
        GW_NEW(layout->spans, cuts->chunk_count + cuts->tensor_count, error))
        status = GW_EXHAUSTED;
    else if (!fill(layout, cuts))
        status = gw_fail(error, GW_INVALID, "the plan's chunks do not cover its tensors");
    if (status != GW_OK)
        gw_layout_free(layout);
    return status;
}

void gw_layout_free(gw_layout *layout) {
    free(layout->tensor_buckets);
    free(layout->tensor_offsets);
    free(layout->buckets);
    free(layout->chunks);
    free(layout->spans);
    *layout = (gw_layout){0};
}
