/* Settings as the protocol carries them: the keys that were given, with their values as text. */
#pragma once

#include "common/settings/settings.h"
#include "common/wire/protocol.h"

/* Points into itself and into the settings, so it must not be moved or outlive them. */
typedef struct gw_setting_list {
    Gw__Setting *items[GW_SETTING_LIMIT];
    size_t count;
    Gw__Setting storage[GW_SETTING_LIMIT];
    gw_short_text numbers[GW_SETTING_LIMIT];
} gw_setting_list;

void gw_setting_list_init(gw_setting_list *list, const gw_settings *settings);

/* A key's value, as text that reads back exactly. It points into the settings or into `number`. */
const char *gw_setting_text(const gw_settings *settings, const char *key, gw_short_text *number);

/* Reads and checks a peer's list. */
gw_status gw_settings_from_list(gw_settings *settings, Gw__Setting *const *items, size_t count,
                                gw_error *error);

/* Likewise for an elastic program's job, which has only the keys that are not about a model. */
gw_status gw_settings_from_program(gw_settings *settings, Gw__Setting *const *items, size_t count,
                                   gw_error *error);

/* The model, the data and the validation data. */
#define GW_INPUT_LIMIT 3

/* That it names a path of the job, and could not lead out of its artifact. */
gw_status gw_input_check(const Gw__Input *input, gw_error *error);
