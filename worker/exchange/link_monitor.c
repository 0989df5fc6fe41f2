#include "worker/exchange/link_monitor.h"

#include "common/base/memory.h"
#include "common/base/text.h"

gw_status gw_link_monitor_init(gw_link_monitor *monitor, const Gw__Plan *plan, gw_error *error) {
    *monitor = (gw_link_monitor){.lease_ms = INT32_MAX};
    GW_TRY(GW_NEW(monitor->links, plan->n_servers, error));
    GW_TRY(GW_NEW(monitor->broken, plan->n_servers, error));
    for (; monitor->count < plan->n_servers; monitor->count++) {
        gw_watched_link *link = &monitor->links[monitor->count];
        gw__broken_link__init(&link->report);
        link->report.server = plan->servers[monitor->count]->process_id;
        link->report.reason = link->reason;
        link->pulses = plan->servers[monitor->count]->pulses;
    }
    return GW_OK;
}

void gw_link_monitor_free(gw_link_monitor *monitor) {
    free(monitor->links);
    free(monitor->broken);
    *monitor = (gw_link_monitor){0};
}

void gw_link_monitor_heard(gw_link_monitor *monitor, uint32_t server) {
    monitor->links[server].report.silent_ms = 0;
}

void gw_link_monitor_moved(gw_link_monitor *monitor) {
    monitor->quiet_ms = 0;
}

void gw_link_monitor_ended(gw_link_monitor *monitor, uint32_t server, const char *why) {
    gw_watched_link *link = &monitor->links[server];
    link->has_ended = true;
    gw_format(link->reason, sizeof link->reason, "%s", why);
    if ((int64_t)link->report.silent_ms < monitor->lease_ms / 2)
        link->report.silent_ms = 0;
}

/* One that ended in a long silence stays silent, since the coordinator may bear that at first. */
void gw_link_monitor_tick(gw_link_monitor *monitor, int64_t elapsed_ms, int64_t lease_ms) {
    monitor->lease_ms = lease_ms;
    monitor->quiet_ms += elapsed_ms;
    for (uint32_t i = 0; i < monitor->count; i++) {
        gw_watched_link *link = &monitor->links[i];
        if (link->pulses && (!link->has_ended || link->report.silent_ms > 0))
            link->report.silent_ms += (uint64_t)elapsed_ms;
    }
}

/* On a slow network a pulse may wait behind the chunks of all links. A cut soon stops those too. */
static bool is_broken(const gw_link_monitor *monitor, const gw_watched_link *link) {
    return link->has_ended || ((int64_t)link->report.silent_ms > monitor->lease_ms &&
                               monitor->quiet_ms > monitor->lease_ms / 2);
}

/* Those that are about to be broken follow, since they tell which end is to blame. */
void gw_link_monitor_report(gw_link_monitor *monitor, Gw__Heartbeat *heartbeat) {
    size_t count = 0;
    for (int pass = 0; pass < 2 && (pass == 0 || count > 0); pass++) {
        for (gw_watched_link *link = monitor->links; link < monitor->links + monitor->count;
             link++) {
            bool is_suspect = (int64_t)link->report.silent_ms > monitor->lease_ms / 2;
            if (is_broken(monitor, link) ? pass == 1 : pass == 0 || !is_suspect)
                continue;
            if (!link->has_ended)
                gw_format(link->reason, sizeof link->reason, "it was silent for %s",
                          gw_duration_text((double)link->report.silent_ms / 1e3).text);
            monitor->broken[count++] = &link->report;
        }
    }
    heartbeat->broken_links = monitor->broken;
    heartbeat->n_broken_links = count;
}
