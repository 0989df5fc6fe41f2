#include "tests/sim/causes.h"

#include <ctype.h>
#include <string.h>

typedef struct period {
    const sim_process *victim;
    sim_causes causes;
    int64_t from_ms, to_ms;
    struct period *next;
} period;

static period *periods;

void sim_causes_begin(void) {
    periods = NULL;
}

void sim_cause_note(const sim_process *victim, sim_causes causes, int64_t duration_ms) {
    period *added = sim_new(1, sizeof *added);
    *added =
        (period){victim, causes, sim.now_ms, sim.now_ms + duration_ms + SIM_AFTERMATH_MS, periods};
    periods = added;
}

void sim_cause_end_hangs(const sim_process *victim) {
    for (period *each = periods; each; each = each->next)
        if (each->victim == victim && each->causes == SIM_WORKER_HANGS)
            each->to_ms = GW_MIN(each->to_ms, sim.now_ms + SIM_AFTERMATH_MS);
}

static bool matches(const period *fault, sim_causes causes, int64_t from_ms, int64_t to_ms) {
    return fault->causes & causes && fault->from_ms <= to_ms && fault->to_ms >= from_ms;
}

bool sim_cause_between(sim_causes causes, int64_t from_ms, int64_t to_ms) {
    for (const period *each = periods; each; each = each->next)
        if (matches(each, causes, from_ms, to_ms))
            return true;
    return false;
}

static bool names(const char *text, const sim_process *node) {
    const char *found = strstr(text, node->name);
    return found && !isdigit((unsigned char)found[strlen(node->name)]);
}

bool sim_cause_of_named_node(sim_causes causes, int64_t at_ms, const char *text) {
    for (const period *each = periods; each; each = each->next)
        if (matches(each, causes, at_ms, at_ms) &&
            (each->victim->role == SIM_COORDINATOR || names(text, each->victim)))
            return true;
    return false;
}
