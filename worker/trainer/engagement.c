#include "worker/trainer/engagement.h"

uint64_t gw_engagement_begin(gw_engagement *engagement, uint64_t job_id) {
    gw_monitor_enter(&engagement->monitor);
    uint64_t number = ++engagement->number;
    engagement->job_id = job_id;
    gw_monitor_leave(&engagement->monitor);
    return number;
}

uint64_t gw_engagement_job(gw_engagement *engagement) {
    gw_monitor_enter(&engagement->monitor);
    uint64_t job_id = engagement->job_id;
    gw_monitor_leave(&engagement->monitor);
    return job_id;
}

bool gw_engagement_end(gw_engagement *engagement, uint64_t job_id, const gw_error *why) {
    gw_monitor_enter(&engagement->monitor);
    bool is_ended = engagement->job_id && (job_id == 0 || job_id == engagement->job_id);
    if (is_ended) {
        engagement->job_id = 0;
        engagement->verdict = *why;
    }
    gw_monitor_leave(&engagement->monitor);
    return is_ended;
}

gw_status gw_engagement_check(gw_engagement *engagement, uint64_t number, gw_error *error) {
    gw_monitor_enter(&engagement->monitor);
    bool has_ended = engagement->number != number || engagement->job_id == 0;
    if (has_ended)
        *error = engagement->verdict;
    gw_monitor_leave(&engagement->monitor);
    return has_ended ? gw_error_status(error) : GW_OK;
}
