#include "common/sum/chunk_sum.h"

#include <math.h>
#include <string.h>

#include "common/base/floats.h"
#include "common/sum/packing.h"

/* All contributions are added to this many values before the next, which keeps those in cache. */
#define PART_VALUES (8 * GW_BLOCK_VALUES)

static const gw_coding plain = {GW_CODEC_NONE};

static uint32_t levels_before(const gw_contribution *contribution) {
    gw_range slots = contribution->sum_slots;
    return gw_tree_levels(contribution->slot - slots.first, slots.count);
}

static uint32_t levels_after(const gw_contribution *contribution) {
    gw_range slots = contribution->sum_slots;
    return gw_tree_levels(contribution->slot + contribution->slot_count - slots.first, slots.count);
}

uint32_t gw_contribution_level(const gw_contribution *contribution) {
    return GW_MAX(levels_before(contribution), levels_after(contribution)) - 1;
}

/* The lowest slot after which a subtree is not finite does not depend on who added the subtree. */
static void note_non_finite(gw_chunk_sum *sum, uint32_t slot, uint32_t tensor) {
    Gw__NonFinite origin = GW__NON_FINITE__INIT;
    origin.slot = slot;
    origin.tensor = tensor;
    if (gw_non_finite_precedes(&origin, sum->is_finite ? NULL : &sum->origin))
        sum->origin = origin;
    sum->is_finite = false;
}

/* A slot without tokens may hold anything (0 / 0, say), so its payload is never read. */
static bool add_nothing(const gw_run *run, const gw_term *term) {
    bool is_finite = true;
    for (size_t i = 0; i < run->count; i++) {
        run->values[i] = term->first ? 0 : run->values[i] / term->divisor;
        is_finite &= isfinite(run->values[i]) != 0;
    }
    return is_finite;
}

static bool add_payload(const gw_chunk *chunk, const gw_contribution *contribution,
                        gw_reader *payload, const gw_run *run, gw_term term) {
    if (contribution->weight == 0)
        return add_nothing(run, &term);
    if (contribution->slot_count > 1)
        return gw_chunk_is_packed(chunk) ? gw_sum_add_packed(payload, run, &term)
                                         : gw_codec_add(plain, payload, run, &term);
    term.weight = contribution->is_weighted ? 1 : (float)contribution->weight;
    return gw_codec_add(chunk->coding, payload, run, &term);
}

/* Some values of one span, and where they lie in each level. */
typedef struct part {
    float *levels[GW_TREE_LEVEL_LIMIT];
    size_t count;
} part;

/* Adds a contribution, and then the subtrees that it completes. */
static bool add_part(const gw_chunk_sum *sum, const gw_chunk *chunk, gw_contribution *contribution,
                     const part *at) {
    bool divides = contribution->last && !sum->is_partial && contribution->total_weight > 0;
    float divisor = divides ? (float)contribution->total_weight : 1;
    uint32_t level = gw_contribution_level(contribution), lowest = levels_after(contribution) - 1;
    gw_term term = {1, level == lowest ? divisor : 1, level == levels_before(contribution)};
    bool is_finite = add_payload(chunk, contribution, &contribution->payload,
                                 &(gw_run){at->levels[level], at->count}, term);
    for (; level > lowest; level--) {
        gw_piece upper = {(const uint8_t *)at->levels[level], at->count * sizeof(float)};
        gw_reader reader = gw_reader_of(&upper);
        is_finite &= gw_codec_add(plain, &reader, &(gw_run){at->levels[level - 1], at->count},
                                  &(gw_term){1, level - 1 == lowest ? divisor : 1});
    }
    return is_finite;
}

/* A NaN's other bits depend on the processor, and on the order of the operands. */
static void make_nans_alike(const gw_run *run) {
    for (size_t i = 0; i < run->count; i++)
        if (isnan(run->values[i]))
            run->values[i] = gw_bits_float(GW_F32_NAN);
}

static void write_part(gw_chunk_sum *sum, const gw_chunk *chunk, const gw_run *run,
                       uint32_t tensor) {
    uint8_t *out = sum->output + sum->output_bytes;
    gw_coding coding = sum->is_partial ? plain : chunk->result_coding;
    if (!sum->is_finite)
        make_nans_alike(run);
    if (sum->is_partial && gw_chunk_is_packed(chunk)) {
        sum->output_bytes += gw_sum_pack(run->values, run->count, out);
        return;
    }
    if (out != (uint8_t *)run->values && !gw_codec_encode(coding, run, out))
        note_non_finite(sum, GW_RESULT_SLOT, tensor);
    sum->output_bytes += gw_codec_bytes(coding, run->count);
}

/* The levels that hold something before the pass or after it. The others are scratch, and use the
 * same first values for every part. */
static uint32_t count_lasting_levels(const gw_chunk_sum *sum, const gw_contribution *first,
                                     const gw_contribution *last) {
    if (!last->last)
        return GW_MAX(levels_before(first), levels_after(last));
    return GW_MAX(levels_before(first), sum->output == (uint8_t *)sum->levels[0] ? 1U : 0);
}

void gw_chunk_sum_add(gw_chunk_sum *sum, const gw_layout *layout, uint64_t seed,
                      gw_contribution *first, const gw_contribution *last) {
    const gw_chunk *chunk = &layout->chunks[first->chunk];
    sum->is_finite |= first->first;
    sum->output_bytes = 0;
    if (sum->is_partial && first->sum_slots.count == 1) {
        sum->output_bytes = first->payload.remaining;
        gw_reader_take(&first->payload, sum->output, sum->output_bytes);
        return;
    }
    part at;
    uint32_t levels = 0, lasting = count_lasting_levels(sum, first, last);
    for (const gw_contribution *each = first; each; each = each == last ? NULL : each->next) {
        levels = GW_MAX(levels, gw_contribution_level(each) + 1);
        if (each->is_non_finite)
            note_non_finite(sum, each->origin.slot, each->origin.tensor);
    }
    memcpy(at.levels, sum->levels, levels * sizeof *at.levels);
    for (const gw_span *span = chunk->spans; span < chunk->spans + chunk->span_count; span++) {
        uint64_t key = gw_rounding_key(seed, first->step, GW_RESULT_SLOT, span->tensor);
        for (uint32_t done = 0; done < span->count; done += PART_VALUES) {
            at.count = GW_MIN(span->count - done, PART_VALUES);
            for (gw_contribution *each = first; each; each = each == last ? NULL : each->next)
                if (!add_part(sum, chunk, each, &at))
                    note_non_finite(sum, each->slot + each->slot_count - 1, span->tensor);
            if (last->last)
                write_part(
                    sum, chunk,
                    &(gw_run){at.levels[0], at.count, key, (span->offset + done) / GW_BLOCK_VALUES},
                    span->tensor);
            for (uint32_t level = 0; level < GW_MIN(lasting, levels); level++)
                at.levels[level] += at.count;
        }
    }
}
