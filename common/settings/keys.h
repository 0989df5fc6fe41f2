/* The table of settings. */
#pragma once

#include "common/settings/settings.h"

/* The default of optimizer.lr with model.from. The rate for a new model would wreck a trained
 * one. */
#define GW_FINE_TUNING_RATE "2e-5"

#define GW_MUON_OUTER_MOMENTUM "0.8"

typedef enum gw_key_kind {
    GW_KEY_NAME,
    GW_KEY_PATH,
    GW_KEY_INTEGER,
    GW_KEY_NUMBER,
    GW_KEY_BYTES,
    GW_KEY_DURATION,
    GW_KEY_CHOICE,
    GW_KEY_VALIDATION
} gw_key_kind;

typedef struct gw_key {
    const char *name;
    size_t offset; /* in gw_settings */
    gw_key_kind kind;
    double least, most;
    const char *fallback; /* the default, as a user would write it; or NULL */
    const char *help;
    const char *const *choices; /* ends with NULL */
    bool below_most;            /* `most` itself is out of range */
} gw_key;

extern const gw_key gw_keys[];
extern const size_t gw_key_count;

const gw_key *gw_key_find(const char *name);

/* Whether any key begins with `name` and a dot. */
bool gw_key_is_section(const char *name);

/* Fails for a name that is not a key, and suggests the key that was probably meant. */
gw_status gw_key_unknown(const char *name, gw_error *error);
