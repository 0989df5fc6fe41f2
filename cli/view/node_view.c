#include "cli/view/node_view.h"

#include <stdlib.h>
#include <string.h>

#include "cli/view/words.h"
#include "common/base/numbers.h"

#define SILENCE_S 2.0 /* heartbeats are more frequent than this */

static const char *role_name(Gw__Role role) {
    static const char *const names[] = {"unknown", "server", "worker", "library", "program"};
    return names[(size_t)role < GW_COUNT(names) ? role : 0];
}

static const char *state_name(Gw__NodeState state) {
    static const char *const names[] = {"unknown", "idle", "joining", "working", "draining"};
    return names[(size_t)state < GW_COUNT(names) ? state : 0];
}

bool gw_node_is_silent(const Gw__NodeStatus *node) {
    return node->silent_seconds > SILENCE_S;
}

static json_t *rate_json(double bytes_per_s) {
    return bytes_per_s > 0 ? gw_json_number(bytes_per_s) : json_null();
}

json_t *gw_node_json(const Gw__NodeStatus *node) {
    json_t *object =
        json_pack("{s:o, s:s, s:s, s:o, s:o, s:o}", "name", gw_json_text(node->name), "role",
                  role_name(node->role), "state", state_name(node->state), "address",
                  gw_json_text(node->address), "jobs", gw_json_texts(node->jobs, node->n_jobs),
                  "silent_seconds", gw_json_number(node->silent_seconds));
    json_object_set_new(object, "link",
                        json_pack("{s:o, s:o, s:b}", "send_rate", rate_json(node->send_rate),
                                  "receive_rate", rate_json(node->receive_rate), "is_slow",
                                  node->has_slow_link));
    if (node->role == GW__ROLE__ROLE_SERVER)
        json_object_update_new(object, json_pack("{s:o, s:o, s:I, s:I}", "weight",
                                                 gw_json_number(node->weight), "share",
                                                 gw_json_number(node->share), "memory_bytes",
                                                 (json_int_t)node->memory_bytes, "memory_reserved",
                                                 (json_int_t)node->memory_reserved));
    else
        json_object_update_new(
            object, json_pack("{s:o, s:I, s:o, s:b}", "device", gw_json_text(node->device), "slots",
                              (json_int_t)node->slots, "compute_seconds",
                              gw_json_number(node->compute_seconds), "is_slow", node->is_slow));
    return object;
}

static void add_load(gw_row *row, const Gw__NodeStatus *node) {
    if (node->role == GW__ROLE__ROLE_SERVER && node->memory_bytes)
        gw_row_add(row, "%s of %s", gw_bytes_text((double)node->memory_reserved).text,
                   gw_bytes_text((double)node->memory_bytes).text);
    else if (node->slots)
        gw_row_add(row, node->compute_seconds > 0 ? "%u slot%s in %s" : "%u slot%s", node->slots,
                   node->slots == 1 ? "" : "s", gw_span_text(node->compute_seconds).text);
    else
        gw_row_add(row, "%s", "");
}

/* The slower direction. */
static void add_link(gw_row *row, const Gw__NodeStatus *node) {
    double rate = GW_MIN(node->send_rate, node->receive_rate);
    if (rate > 0)
        gw_row_add(row, "%s/s%s", gw_bytes_text(rate).text, node->has_slow_link ? ", slow" : "");
    else
        gw_row_add(row, "%s", "");
}

static void fill_without_jobs(gw_row *row, const void *item) {
    const Gw__NodeStatus *node = item;
    gw_row_add(row, "%s", node->name);
    gw_row_add(row, "%s", role_name(node->role));
    if (gw_node_is_silent(node))
        gw_row_add(row, "silent for %s", gw_span_text(node->silent_seconds).text);
    else
        gw_row_add(row, "%s%s", state_name(node->state), node->is_slow ? ", slow" : "");
    add_load(row, node);
    add_link(row, node);
    gw_row_add(row, "%s", node->device);
    gw_row_add(row, "%s", node->address);
}

static void fill(gw_row *row, const void *item) {
    const Gw__NodeStatus *node = item;
    char jobs[sizeof row->cells[0]] = "";
    for (size_t i = 0; i < node->n_jobs; i++)
        gw_append(jobs, sizeof jobs, "%s%s", i ? "," : "", node->jobs[i]);
    fill_without_jobs(row, item);
    gw_row_add(row, "%s", jobs);
}

static int compare(const void *left, const void *right) {
    const Gw__NodeStatus *a = *(void *const *)left, *b = *(void *const *)right;
    return a->role != b->role ? (a->role < b->role ? 1 : -1) : strverscmp(a->name, b->name);
}

gw_table gw_node_table(void **nodes, size_t count, bool with_jobs) {
    static const gw_column columns[] = {
        {.heading = "NAME"},    {.heading = "ROLE"}, {.heading = "STATE"},
        {.heading = "LOAD"},    {.heading = "LINK"}, {.heading = "DEVICE"},
        {.heading = "ADDRESS"}, {.heading = "JOBS"}, {0}};
    if (count > 0)
        qsort(nodes, count, sizeof *nodes, compare);
    return (gw_table){columns, with_jobs ? fill : fill_without_jobs, nodes, .count = count};
}
