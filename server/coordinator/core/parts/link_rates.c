#include "server/coordinator/core/parts/link_rates.h"

#include <math.h>

#include "common/base/memory.h"

enum {
    ENOUGH_READINGS = 2
};

gw_status gw_link_rates_begin(gw_link_rates *rates, const gw_plan *plan, gw_error *error) {
    gw_link_rates_free(rates);
    GW_TRY(GW_NEW(rates->links, plan->server_count + plan->members->count, error));
    GW_TRY(GW_NEW(rates->sorted, plan->server_count + plan->members->count, error));
    rates->server_count = plan->server_count;
    for (uint32_t i = 0; i < plan->server_count; i++)
        rates->links[rates->count++] = (gw_link){plan->servers[i].node, .is_server = true};
    GW_EACH_MEMBER (plan->members, node) {
        if (node->member.slot_count == 0)
            continue;
        node->member.link_index = rates->count;
        rates->links[rates->count++] = (gw_link){node};
    }
    return GW_OK;
}

/* A server stands in the cuts once for each connection. */
void gw_link_rates_note_cuts(gw_link_rates *rates, const gw_cuts *cuts) {
    double values = 0;
    for (size_t i = 0; i < cuts->chunk_count; i++) {
        rates->links[cuts->chunk_servers[i] % rates->server_count].share += cuts->chunk_values[i];
        values += cuts->chunk_values[i];
    }
    for (gw_link *link = rates->links; link < rates->links + rates->server_count; link++)
        link->node->link.share = link->share /= values;
}

void gw_link_rates_free(gw_link_rates *rates) {
    free(rates->links);
    free(rates->sorted);
    *rates = (gw_link_rates){0};
}

static gw_link *find(const gw_link_rates *rates, const gw_node *node, uint32_t position) {
    uint32_t index = node->role == GW__ROLE__ROLE_SERVER ? position : node->member.link_index;
    return index < rates->count && rates->links[index].node == node ? &rates->links[index] : NULL;
}

void gw_link_rates_take_reading(gw_link_rates *rates, const gw_node *node,
                                const Gw__LinkReading *reading, uint32_t connections) {
    gw_link *link = find(rates, node, reading->position);
    if (!link)
        return;
    double times = link->is_server ? connections : 1;
    uint64_t read_rates[] = {reading->send_rate, reading->receive_rate};
    uint64_t read_bytes[] = {reading->sent_bytes, reading->received_bytes};
    for (gw_direction way = 0; way < GW_DIRECTIONS; way++) {
        double rate = times * (double)read_rates[way];
        link->rates[way] = fmax(rate, link->last_rates[way]);
        link->last_rates[way] = rate;
        link->bytes[way] = times * (double)read_bytes[way];
        link->node->link.rates[way] = rate > 0 ? rate : node->link.rates[way];
    }
    double processor_s = (double)reading->processor_us / 1e6;
    link->processor_s = fmax(processor_s, link->last_processor_s);
    link->last_processor_s = processor_s;
    link->reading_count += link->reading_count < ENOUGH_READINGS;
}

static void add_stream(gw_link *link, double rate) {
    gw_stream_group *group = &link->streams[GW_MIN(ilogb(rate), GW_RATE_OCTAVES - 1)];
    link->probed_sum += rate;
    group->lowest_rate = group->count++ ? fminf(group->lowest_rate, (float)rate) : (float)rate;
}

void gw_link_rates_take_probe(gw_link_rates *rates, const gw_node *node,
                              const Gw__ProbeResult *result) {
    gw_link *worker = find(rates, node, UINT32_MAX);
    if (!worker || worker->has_answered)
        return;
    worker->has_answered = true;
    for (size_t i = 0; i < GW_MIN(result->n_rates, rates->server_count); i++) {
        if (result->rates[i] == 0)
            continue;
        add_stream(worker, (double)result->rates[i]);
        add_stream(&rates->links[i], (double)result->rates[i]);
    }
}

void gw_link_rates_time_compute(gw_link_rates *rates) {
    for (gw_link *link = rates->links + rates->server_count; link < rates->links + rates->count;
         link++)
        link->compute_sum_s += (double)link->node->member.compute_us / 1e6;
}

void gw_link_rates_average_compute(gw_link_rates *rates, uint32_t steps) {
    for (gw_link *link = rates->links + rates->server_count; link < rates->links + rates->count;
         link++) {
        link->compute_s = link->compute_sum_s / steps / link->node->member.slot_count;
        link->compute_sum_s = 0;
    }
}

/* A server without a chunk has nothing to read. */
bool gw_link_rates_are_known(const gw_link_rates *rates) {
    GW_EACH_LINK (rates, link)
        if (link->reading_count < ENOUGH_READINGS && (!link->is_server || link->share > 0))
            return false;
    return true;
}

bool gw_link_rates_is_probe_over(const gw_link_rates *rates) {
    GW_EACH_LINK (rates, link)
        if (!link->is_server && !link->has_answered)
            return false;
    return true;
}

/* The streams began together. So if n of them reached some rate, the link carried n times that. */
void gw_link_rates_sum_probe(gw_link_rates *rates) {
    GW_EACH_LINK (rates, link) {
        double count = 0;
        for (size_t octave = GW_RATE_OCTAVES; octave-- > 0;) {
            count += link->streams[octave].count;
            link->probed_rate = fmax(link->probed_rate, count * link->streams[octave].lowest_rate);
        }
    }
}

static int compare_hosts(const void *left, const void *right) {
    uint64_t a = (*(gw_link *const *)left)->node->host, b = (*(gw_link *const *)right)->node->host;
    return (a > b) - (a < b);
}

void gw_link_rates_sum_hosts(gw_link_rates *rates) {
    gw_link **sorted = rates->sorted;
    for (uint32_t i = 0; i < rates->count; i++)
        sorted[i] = &rates->links[i];
    qsort(sorted, rates->count, sizeof(void *), compare_hosts);
    for (uint32_t first = 0, end = 0; first < rates->count; first = end) {
        double bytes[GW_DIRECTIONS] = {0};
        for (; end < rates->count && sorted[end]->node->host == sorted[first]->node->host; end++)
            for (gw_direction way = 0; way < GW_DIRECTIONS; way++)
                bytes[way] += sorted[end]->bytes[way];
        for (uint32_t i = first; i < end; i++)
            for (gw_direction way = 0; way < GW_DIRECTIONS; way++)
                sorted[i]->host_factors[way] =
                    sorted[i]->bytes[way] > 0 ? bytes[way] / sorted[i]->bytes[way] : 1;
    }
}
