#include "common/wire/values.h"

#include <string.h>

#include "common/base/memory.h"
#include "common/base/text.h"

typedef struct named_value {
    Gw__Value message;
    char name[GW_VALUE_NAME_BYTES];
} named_value;

/* A name stands between quotes in a line of metrics.jsonl, beside the step's own number. */
static gw_status check_name(const char *name, gw_error *error) {
    char printed[GW_VALUE_NAME_BYTES];
    gw_format(printed, sizeof printed, "%s", name);
    if (!name[0] || strcmp(printed, name) != 0 || strpbrk(name, "\"\\") ||
        strcmp(name, "step") == 0)
        return gw_fail(error, GW_INVALID,
                       "'%.80s' cannot name a logged value: use up to %d bytes of printable text, "
                       "without quotes or backslashes, and not 'step'",
                       name, GW_VALUE_NAME_BYTES - 1);
    return GW_OK;
}

static gw_status find_room(gw_values *values, uint64_t step, named_value **room, gw_error *error) {
    if (!values->items)
        GW_TRY(GW_NEW(values->items, GW_LOGGED_LIMIT, error));
    if (values->count < GW_LOGGED_LIMIT) {
        GW_TRY(GW_NEW(*room, 1, error));
        values->items[values->count++] = &(*room)->message;
        return GW_OK;
    }
    Gw__Value *oldest = values->items[0];
    for (size_t i = 1; i < values->count; i++)
        oldest = values->items[i]->step < oldest->step ? values->items[i] : oldest;
    *room = (named_value *)oldest;
    if (oldest->step >= step)
        return gw_fail(error, GW_INVALID, "a step can log at most %d values", GW_LOGGED_LIMIT);
    return GW_OK;
}

gw_status gw_values_set(gw_values *values, const char *name, double value, uint64_t step,
                        gw_error *error) {
    GW_TRY(check_name(name, error));
    named_value *place = NULL;
    for (size_t i = 0; !place && i < values->count; i++)
        if (strcmp(values->items[i]->name, name) == 0)
            place = (named_value *)values->items[i];
    if (!place)
        GW_TRY(find_room(values, step, &place, error));
    gw__value__init(&place->message);
    gw_format(place->name, sizeof place->name, "%s", name);
    place->message.name = place->name;
    place->message.value = value;
    place->message.step = step;
    return GW_OK;
}

void gw_values_merge(gw_values *values, Gw__Value *const *items, size_t count) {
    gw_error unused;
    for (size_t i = 0; i < count; i++)
        gw_values_set(values, items[i]->name, items[i]->value, items[i]->step, &unused);
}

void gw_values_rewind(gw_values *values, uint64_t step) {
    size_t count = 0;
    for (size_t i = 0; i < values->count; i++) {
        if (values->items[i]->step <= step)
            values->items[count++] = values->items[i];
        else
            free(values->items[i]);
    }
    values->count = count;
}

void gw_values_clear(gw_values *values) {
    while (values->count > 0)
        free(values->items[--values->count]);
    GW_DROP(values->items, free);
}
