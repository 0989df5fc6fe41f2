/* One run of one case on one device: it hands out seeded tensors between guard bytes, and collects
 * them afterwards. Needs no test library, so that it builds on a bare machine with a GPU. */
#pragma once

#include "worker/backend/device.h"

typedef enum kind {
    ACTIVATIONS,
    FLOATS,
    DOUBLES,
    BF16_BITS,
    BYTES /* compared only for being equal */
} kind;

typedef enum use {
    READ,    /* random, and must come back unchanged */
    WRITTEN, /* NaNs at first */
    UPDATED, /* random at first */
    SCRATCH  /* each backend may leave what it likes */
} use;

typedef struct tensor {
    const char *name;
    kind kind; /* never ACTIVATIONS */
    use use;
    size_t count, bytes;
    uint8_t *on_device; /* these three include the guards */
    uint8_t *before, *after;
} tensor;

typedef struct trial {
    gw_device *device;
    tensor tensors[24];
    size_t tensor_count;
    gw_error error;
} trial;

/* Random values are uniform between `low` and `high`. */
void *trial_tensor(trial *t, const char *name, kind what, use how, size_t count, double low,
                   double high);

/* A tensor that starts as these bytes. */
void *trial_given(trial *t, const char *name, kind what, use how, size_t count, const void *values);

/* Ends the program: a device that fails leaves nothing worth comparing. */
void trial_require(trial *t, gw_status status);

/* Fetches every tensor, and checks that guards and inputs are untouched. */
bool trial_finish(trial *t);

/* With a tolerance of 0, for the same bits. Prints what differs. */
bool trial_agrees(const trial *ours, const trial *theirs, const char *their_name, double tolerance);
void trial_free(trial *t);

typedef struct backend_case {
    const char *name;
    void (*run)(trial *t, const uint32_t *sizes);
    uint32_t sizes[14];
    bool exact; /* every backend must give the same bits */
    bool large; /* beyond one pass of a real GPU's grid, and too slow for the plain reference */
} backend_case;

extern const backend_case backend_cases[];
extern const size_t backend_case_count;

/* Turns a CPU device into one that computes with plain loops in double precision. */
void become_reference(gw_device *device);
