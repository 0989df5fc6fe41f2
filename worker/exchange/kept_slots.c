#include "worker/exchange/kept_slots.h"

#include "common/base/memory.h"

/* A shorter slot is lost in the time that any recovery takes. */
#define LEAST_SLOT_US 20000

/* A core copies about 4,000 bytes in a microsecond, and may spend a twentieth of a slot on that. */
#define MOST_BYTES_PER_US 200

void gw_kept_slots_free(gw_kept_slots *kept) {
    for (size_t i = 0; i < kept->count; i++) {
        free(kept->entries[i]->bytes);
        free(kept->entries[i]);
    }
    free(kept->entries);
    free(kept->listed);
}

static gw_status lengthen_list(gw_kept_slots *kept, gw_error *error) {
    return gw_reserve(&kept->listed, &kept->listed_capacity,
                      kept->count + kept->suspended_count + 1, sizeof(uint32_t), error);
}

static gw_kept_slot *add_entry(gw_kept_slots *kept, uint64_t bytes) {
    gw_kept_slot *entry;
    gw_error unused; /* the slot is then simply not kept */
    if ((kept->count + 1) * bytes > kept->limit_bytes ||
        gw_reserve(&kept->entries, &kept->capacity, kept->count + 1, sizeof(void *), &unused) ||
        lengthen_list(kept, &unused) || GW_NEW(entry, 1, &unused))
        return NULL;
    if (!(entry->bytes = gw_allocate_aligned(bytes, &unused))) {
        free(entry);
        return NULL;
    }
    return kept->entries[kept->count++] = entry;
}

bool gw_kept_slots_pay_off(const gw_kept_slots *kept, uint64_t bytes) {
    return kept->slot_us >= LEAST_SLOT_US && bytes <= MOST_BYTES_PER_US * kept->slot_us;
}

gw_kept_slot *gw_kept_slots_claim(gw_kept_slots *kept, gw_kept_slot wanted, uint64_t bytes) {
    gw_kept_slot *entry = NULL;
    for (size_t i = 0; i < kept->count && !entry; i++) {
        gw_kept_slot *each = kept->entries[i];
        if (each->step != wanted.step || (!each->is_whole && each->generation != wanted.generation))
            entry = each;
    }
    if (!entry && !(entry = add_entry(kept, bytes)))
        return NULL;
    wanted.bytes = entry->bytes;
    *entry = wanted;
    return entry;
}

gw_kept_slot *gw_kept_slots_find(const gw_kept_slots *kept, uint64_t step, uint32_t slot) {
    for (size_t i = 0; i < kept->count; i++) {
        gw_kept_slot *each = kept->entries[i];
        if (each->is_whole && each->step == step && each->slot == slot)
            return each;
    }
    return NULL;
}

static void turn_to_step(gw_kept_slots *kept, uint64_t step) {
    if (kept->suspended_step != step)
        kept->suspended_count = 0;
    kept->suspended_step = step;
}

void gw_kept_slots_suspend(gw_kept_slots *kept, uint64_t step, uint32_t slot) {
    gw_error unused; /* the slot may then be dealt to another worker */
    turn_to_step(kept, step);
    for (size_t i = 0; i < kept->suspended_count; i++)
        if (kept->listed[i] == slot)
            return;
    if (lengthen_list(kept, &unused) == GW_OK)
        kept->listed[kept->suspended_count++] = slot;
}

size_t gw_kept_slots_list(gw_kept_slots *kept, uint64_t step) {
    turn_to_step(kept, step);
    size_t count = kept->suspended_count;
    for (size_t i = 0; i < kept->count; i++)
        if (kept->entries[i]->is_whole && kept->entries[i]->step == step)
            kept->listed[count++] = kept->entries[i]->slot;
    return count;
}

void gw_kept_slots_forget(gw_kept_slots *kept) {
    kept->suspended_count = 0;
    for (size_t i = 0; i < kept->count; i++)
        kept->entries[i]->step = 0;
}
