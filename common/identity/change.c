#include "common/identity/change.h"

#include <inttypes.h>
#include <string.h>

#include "common/base/numbers.h"
#include "common/codec/codec.h"
#include "common/settings/keys.h"

void gw_change_note(gw_change *change, gw_change_kind kind, const char *format, ...) {
    if (kind <= change->kind)
        return;
    *change = (gw_change){kind};
    va_list arguments;
    va_start(arguments, format);
    gw_format_list(change->text, sizeof change->text, format, arguments);
    va_end(arguments);
}

void gw_change_compare(gw_change *change, gw_change_kind kind, const char *heading,
                       const char *name, const char *then, const char *now) {
    if (kind <= change->kind || strcmp(then, now) == 0)
        return;
    gw_change_note(change, kind, "%s%s%.95s was %.63s, and is %.63s", heading ? heading : "",
                   heading ? ": " : "", name, then, now);
    gw_format(change->name, sizeof change->name, "%s", name);
    gw_format(change->then, sizeof change->then, "%s", then);
    gw_format(change->now, sizeof change->now, "%s", now);
}

/* Where a model's key was left out, only the worker that builds the model knows its value. */
static bool can_be_compared(const gw_key *key, const gw_settings *then, const gw_settings *now) {
    if (key->kind == GW_KEY_PATH)
        return false;
    if (key->kind == GW_KEY_VALIDATION)
        return !then->data.validation.path.text[0] && !now->data.validation.path.text[0];
    if (strcmp(key->name, "exchange.ratio") == 0)
        return now->exchange.codec == GW_CODEC_TOPK;
    if (strncmp(key->name, "outer.", strlen("outer.")) == 0)
        return gw_settings_have_rounds(then) && gw_settings_have_rounds(now);
    if (strncmp(key->name, "model.", strlen("model.")) == 0 ||
        strcmp(key->name, "train.slots") == 0)
        return gw_settings_origin(then, key->name) && gw_settings_origin(now, key->name);
    return true;
}

void gw_change_compare_settings(gw_change *change, const gw_settings *then,
                                const gw_settings *now) {
    /* The trainer's slots divide one batch, unless each steps by itself. A program has no
     * train.batch: its slots add up to it. */
    gw_change_kind of_slots =
        now->train.batch && !gw_settings_have_rounds(now) ? GW_CHANGE_ROUNDING : GW_CHANGE_TRAINING;
    const struct {
        const char *prefix;
        gw_change_kind kind;
        const char *heading;
    } rules[] = {{"model.dropout", GW_CHANGE_TRAINING},
                 {"model.", GW_CHANGE_MODEL, "the model has changed"},
                 {"data.validation", GW_CHANGE_TRAINING, "the data has changed"},
                 {"train.batch", GW_CHANGE_TRAINING},
                 {"train.slots", of_slots},
                 {"train.micro_batch", GW_CHANGE_ROUNDING},
                 {"train.precision", GW_CHANGE_TRAINING},
                 {"train.seed", GW_CHANGE_TRAINING},
                 {"train.aux_weight", GW_CHANGE_TRAINING},
                 {"train.local_steps", GW_CHANGE_TRAINING},
                 {"optimizer.kind", GW_CHANGE_MODEL},
                 {"optimizer.", GW_CHANGE_TRAINING},
                 {"outer.", GW_CHANGE_TRAINING},
                 {"exchange.codec", GW_CHANGE_TRAINING},
                 {"exchange.ratio", GW_CHANGE_TRAINING}};
    for (const gw_key *key = gw_keys; key < gw_keys + gw_key_count; key++) {
        gw_short_text numbers[2];
        size_t i = 0; /* the first rule that matches */
        while (i < GW_COUNT(rules) &&
               strncmp(key->name, rules[i].prefix, strlen(rules[i].prefix)) != 0)
            i++;
        if (i < GW_COUNT(rules) && can_be_compared(key, then, now))
            gw_change_compare(change, rules[i].kind, rules[i].heading, key->name,
                              gw_setting_text(then, key->name, &numbers[0]),
                              gw_setting_text(now, key->name, &numbers[1]));
    }
}

void gw_change_compare_steps(gw_change *change, uint64_t checkpoint_step, uint64_t steps) {
    if (steps && checkpoint_step > steps)
        gw_change_note(change, GW_CHANGE_MODEL,
                       "the newest checkpoint is at step %" PRIu64 ", but train.steps is %" PRIu64,
                       checkpoint_step, steps);
}

gw_status gw_on_change_parse(const char *text, Gw__OnChange *on_change, gw_error *error) {
    static const char *const names[] = {[GW__ON_CHANGE__ON_CHANGE_ERROR] = "error",
                                        [GW__ON_CHANGE__ON_CHANGE_RESTART] = "restart",
                                        [GW__ON_CHANGE__ON_CHANGE_CONTINUE] = "continue"};
    for (size_t i = 0; i < GW_COUNT(names); i++) {
        *on_change = (Gw__OnChange)i;
        if (strcmp(text, names[i]) == 0)
            return GW_OK;
    }
    return gw_fail(error, GW_INVALID, "'%.80s' is not one of: error, restart, continue", text);
}

static gw_status refuse(const gw_change *change, gw_rerun rerun, gw_error *error) {
    gw_error_set(error, GW_INVALID,
                 "job %s differs from its %s run: %s. Undo that, take another name%s, or start "
                 "anew with %s",
                 rerun.job, rerun.is_finished ? "finished" : "earlier", change->text,
                 rerun.is_program ? "" : " or output",
                 rerun.is_program ? "on_change=\"restart\"" : "--on-change restart");
    if (change->kind != GW_CHANGE_MODEL && rerun.on_change == GW__ON_CHANGE__ON_CHANGE_CONTINUE)
        gw_append(error->message, sizeof error->message, ". To continue, raise the steps");
    else if (change->kind != GW_CHANGE_MODEL)
        gw_append(error->message, sizeof error->message, ". To train on from there, %suse %s",
                  rerun.is_finished ? "raise the steps and " : "",
                  rerun.is_program ? "on_change=\"continue\"" : "--on-change continue");
    return GW_INVALID;
}

/* With no step left, going on would hand out a result that the new settings had no part in. */
gw_status gw_change_decide(const gw_change *change, gw_rerun rerun, bool *restarts,
                           gw_error *error) {
    gw_change_kind allowed = rerun.is_finished ? GW_CHANGE_NONE
                             : rerun.on_change == GW__ON_CHANGE__ON_CHANGE_CONTINUE
                                 ? GW_CHANGE_TRAINING
                                 : GW_CHANGE_ROUNDING;
    *restarts =
        change->kind != GW_CHANGE_NONE && rerun.on_change == GW__ON_CHANGE__ON_CHANGE_RESTART;
    return *restarts || change->kind <= allowed ? GW_OK : refuse(change, rerun, error);
}
