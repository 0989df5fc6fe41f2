/* Acts on what is measured of the nodes' links: which workers the job keeps, and which it takes. */
#include "server/coordinator/core/job_parts.h"

void gw_job_link_measured(gw_job *job, gw_node *node, const Gw__LinkReading *reading) {
    if (job->life.phase == GW_PHASE_STEPPING && reading->generation == job->replica.generation)
        gw_link_rates_take_reading(&job->links.rates, node, reading, job->flow.planned_connections);
}

void gw_job_link_probed(gw_job *job, gw_node *node, const Gw__ProbeResult *result) {
    if (job->life.phase == GW_PHASE_STEPPING && result->generation == job->replica.generation)
        gw_link_rates_take_probe(&job->links.rates, node, result);
}

static void announce(gw_job *job, const gw_link *link, gw_moment at) {
    const gw_slow_node *slow = gw_slow_nodes_find(&job->links.slow, link->node);
    Gw__Event event = {.kind = GW_EVENT(LINK_SLOW)};
    if (slow && slow->has_slow_link)
        gw_event_log_add(&job->events, event, at, "%s", gw_advice_describe_link(slow).message);
    else
        gw_event_log_add(&job->events, event, at, "the link of %s is no longer slow",
                         link->node->label);
}

void gw_job_review_links(gw_job *job, gw_moment at) {
    if (gw_replicas_is_final(&job->replica))
        return;
    gw_review_outcome outcome = gw_link_review_step(&job->links, at);
    if (outcome == GW_REVIEW_NOT_DUE)
        return;
    gw_advice_name_slow_links(&job->advice, &job->links, at);
    if (outcome == GW_REVIEW_KEEPS_PLAN)
        return;
    gw_plan_want_change(&job->plan, at);
    if (outcome == GW_REVIEW_ASKS_PROBE) {
        gw_job_log(job->spec.name, GW_LOG_INFO, at, "the next plan probes the links");
        return;
    }
    gw_flow_look_again(&job->flow);
    GW_EACH_LINK (&job->links.rates, link)
        if (link->is_news)
            announce(job, link, at);
}

/* If other workers have been lost since the decision, it may be wrong now. */
void gw_job_release_slow_workers(gw_job *job, gw_moment at) {
    static const gw_error why = {GW_FAILED, "the job is faster without it"};
    if (gw_replicas_count_holders(&job->replica) < job->plan.worker_count)
        return;
    for (uint32_t i = job->members.count; i-- > 0;) {
        gw_node *node = job->members.nodes[i];
        if (!node->member.is_unwanted ||
            gw_replicas_count_holders(&job->replica) <= gw_spec_least_workers(&job->spec))
            continue;
        gw_event_log_add(&job->events, (Gw__Event){.kind = GW_EVENT(WORKER_SLOW)}, at,
                         "%s %s, and the job should be %.1f times as fast without it", node->label,
                         node->member.is_slow ? "computes slowly" : "has a slow link",
                         job->links.gain);
        gw_job_release(job, node, &why, at);
    }
}

void gw_job_skip_slow_workers(gw_job *job, gw_free_nodes *free_nodes, gw_moment at) {
    if (job->links.slow.count == 0 || job->life.phase == GW_PHASE_QUEUED)
        return;
    uint32_t fast =
        gw_slow_nodes_filter(&job->links.slow, free_nodes->workers, free_nodes->worker_count, at);
    uint32_t available = gw_denylist_filter(&job->denylist, free_nodes->workers, fast, false, at);
    GW_EACH_MEMBER (&job->members, node)
        available += !node->is_draining;
    if (available >= gw_spec_least_workers(&job->spec))
        free_nodes->worker_count = fast;
}
