#include "worker/exchange/vigil.h"

#include "common/base/memory.h"
#include "common/base/text.h"

gw_status gw_vigil_init(gw_vigil *vigil, const Gw__Plan *plan, gw_error *error) {
    *vigil = (gw_vigil){.lease_ms = INT32_MAX};
    GW_TRY(GW_NEW(vigil->links, plan->n_servers, error));
    GW_TRY(GW_NEW(vigil->broken, plan->n_servers, error));
    for (; vigil->count < plan->n_servers; vigil->count++) {
        gw_watched_link *link = &vigil->links[vigil->count];
        gw__broken_link__init(&link->report);
        link->report.server = plan->servers[vigil->count]->process_id;
        link->report.reason = link->reason;
        link->pulses = plan->servers[vigil->count]->pulses;
    }
    return GW_OK;
}

void gw_vigil_free(gw_vigil *vigil) {
    free(vigil->links);
    free(vigil->broken);
    *vigil = (gw_vigil){0};
}

void gw_vigil_heard(gw_vigil *vigil, uint32_t server) {
    vigil->links[server].report.silent_ms = 0;
}

void gw_vigil_moved(gw_vigil *vigil) {
    vigil->quiet_ms = 0;
}

void gw_vigil_ended(gw_vigil *vigil, uint32_t server, const char *why) {
    gw_watched_link *link = &vigil->links[server];
    link->has_ended = true;
    gw_format(link->reason, sizeof link->reason, "%s", why);
    if ((int64_t)link->report.silent_ms < vigil->lease_ms / 2)
        link->report.silent_ms = 0;
}

/* One that ended in a long silence stays silent, since the coordinator may bear that at first. */
void gw_vigil_tick(gw_vigil *vigil, int64_t elapsed_ms, int64_t lease_ms) {
    vigil->lease_ms = lease_ms;
    vigil->quiet_ms += elapsed_ms;
    for (uint32_t i = 0; i < vigil->count; i++) {
        gw_watched_link *link = &vigil->links[i];
        if (link->pulses && (!link->has_ended || link->report.silent_ms > 0))
            link->report.silent_ms += (uint64_t)elapsed_ms;
    }
}

/* On a slow network a pulse may wait behind the chunks of all links. A cut soon stops those too. */
static bool is_broken(const gw_vigil *vigil, const gw_watched_link *link) {
    return link->has_ended || ((int64_t)link->report.silent_ms > vigil->lease_ms &&
                               vigil->quiet_ms > vigil->lease_ms / 2);
}

/* Those that are about to be broken follow, since they tell which end is to blame. */
void gw_vigil_report(gw_vigil *vigil, Gw__Heartbeat *heartbeat) {
    size_t count = 0;
    for (int pass = 0; pass < 2 && (pass == 0 || count > 0); pass++) {
        for (gw_watched_link *link = vigil->links; link < vigil->links + vigil->count; link++) {
            bool is_ailing = (int64_t)link->report.silent_ms > vigil->lease_ms / 2;
            if (is_broken(vigil, link) ? pass == 1 : pass == 0 || !is_ailing)
                continue;
            if (!link->has_ended)
                gw_format(link->reason, sizeof link->reason, "it was silent for %s",
                          gw_duration_text((double)link->report.silent_ms / 1e3).text);
            vigil->broken[count++] = &link->report;
        }
    }
    heartbeat->broken_links = vigil->broken;
    heartbeat->n_broken_links = count;
}
