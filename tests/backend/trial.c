#include "tests/backend/trial.h"

#include <math.h>
#include <stdio.h>

#include "common/base/floats.h"
#include "common/base/memory.h"
#include "common/base/random.h"

enum {
    GUARD_BYTES = 256,
    GUARD = 0xfe /* as a float, about -1.7e38, so that reading it shows too */
};

static size_t value_bytes(kind what) {
    return what == DOUBLES ? 8 : what == FLOATS ? 4 : what == BF16_BITS ? 2 : 1;
}

void trial_require(trial *t, gw_status status) {
    if (status == GW_OK)
        return;
    printf("FAILED: %s\n", t->error.message);
    exit(1);
}

static tensor *add_tensor(trial *t, const char *name, kind what, use how, size_t count) {
    GW_ASSERT(t->tensor_count < GW_COUNT(t->tensors));
    tensor *added = &t->tensors[t->tensor_count++];
    if (what == ACTIVATIONS)
        what = t->device->precision == GW_BF16 ? BF16_BITS : FLOATS;
    *added = (tensor){name, what, how, count,
                      .bytes = count * value_bytes(what) + (size_t)2 * GUARD_BYTES};
    trial_require(t, GW_NEW(added->before, added->bytes, &t->error));
    trial_require(t, GW_NEW(added->after, added->bytes, &t->error));
    trial_require(t, gw_pool_allocate(t->device->memory, added->bytes, t->device->stream,
                                      (void **)&added->on_device, &t->error));
    memset(added->before, GUARD, added->bytes);
    memset(added->before + GUARD_BYTES, 0xff, count * value_bytes(what));
    return added;
}

static void *send(trial *t, const tensor *ready) {
    t->device->table->upload(t->device, ready->on_device, ready->before, ready->bytes);
    return ready->on_device + GUARD_BYTES;
}

void *trial_tensor(trial *t, const char *name, kind what, use how, size_t count, double low,
                   double high) {
    tensor *added = add_tensor(t, name, what, how, count);
    void *values = added->before + GUARD_BYTES;
    for (size_t i = 0; i < count && how != WRITTEN; i++) {
        double value = low + (high - low) * gw_random_unit(gw_random(count, t->tensor_count), i);
        if (added->kind == DOUBLES)
            ((double *)values)[i] = value;
        else if (added->kind == FLOATS)
            ((float *)values)[i] = (float)value;
        else
            ((uint16_t *)values)[i] = gw_bf16_from_float((float)value);
    }
    return send(t, added);
}

void *trial_given(trial *t, const char *name, kind what, use how, size_t count,
                  const void *values) {
    tensor *added = add_tensor(t, name, what, how, count);
    memcpy(added->before + GUARD_BYTES, values, count * value_bytes(added->kind));
    return send(t, added);
}

bool trial_finish(trial *t) {
    bool sound = true;
    for (tensor *each = t->tensors; each < t->tensors + t->tensor_count; each++) {
        t->device->table->download(t->device, each->after, each->on_device, each->bytes);
        trial_require(t, gw_device_finish(t->device, &t->error));
        gw_device_release(t->device, each->on_device);
        size_t end = each->bytes - GUARD_BYTES;
        if (memcmp(each->before, each->after, each->use == READ ? end : GUARD_BYTES) != 0 ||
            memcmp(each->before + end, each->after + end, GUARD_BYTES) != 0) {
            printf("  %s was written where it must not be\n", each->name);
            sound = false;
        }
    }
    trial_require(t, gw_device_finish(t->device, &t->error)); /* frees them for every stream */
    return sound;
}

static double value_at(const tensor *of, size_t i) {
    const void *values = of->after + GUARD_BYTES;
    return of->kind == DOUBLES  ? ((const double *)values)[i]
           : of->kind == FLOATS ? ((const float *)values)[i]
                                : gw_bf16_to_float(((const uint16_t *)values)[i]);
}

/* Relative to the whole tensor: its norm, and for a single stray value, its largest. */
static double relative_error(const tensor *ours, const tensor *theirs) {
    double errors = 0, squares = 1e-60, worst = 0, largest = 1e-30;
    for (size_t i = 0; i < ours->count; i++) {
        double expected = value_at(theirs, i), difference = value_at(ours, i) - expected;
        if (isinf(expected) && value_at(ours, i) == expected)
            continue;
        errors += difference * difference;
        squares += expected * expected;
        worst = fmax(worst, fabs(difference));
        largest = fmax(largest, fabs(expected));
    }
    return isnan(errors) ? NAN : fmax(sqrt(errors / squares), worst / largest / 2);
}

bool trial_agrees(const trial *ours, const trial *theirs, const char *their_name,
                  double tolerance) {
    bool agrees = true;
    for (size_t i = 0; i < ours->tensor_count; i++) {
        const tensor *own = &ours->tensors[i], *other = &theirs->tensors[i];
        if (own->use == SCRATCH)
            continue;
        bool bitwise = tolerance == 0 || own->kind == BYTES || own->use == READ;
        double error = bitwise ? 0 : relative_error(own, other);
        if (bitwise ? memcmp(own->after, other->after, own->bytes) == 0 : error <= tolerance)
            continue;
        agrees = false;
        if (bitwise)
            printf("  %s has other bits than on %s\n", own->name, their_name);
        else
            printf("  %s differs from %s by %.2g\n", own->name, their_name, error);
    }
    return agrees;
}

void trial_free(trial *t) {
    for (size_t i = 0; i < t->tensor_count; i++) {
        free(t->tensors[i].before);
        free(t->tensors[i].after);
    }
}
