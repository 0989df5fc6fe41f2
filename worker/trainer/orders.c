#include "worker/trainer/orders.h"

#include "common/base/clock.h"

void gw_orders_begin(gw_orders *orders, uint64_t job_id) {
    gw_monitor_enter(&orders->monitor);
    orders->job_id = job_id;
    orders->collect = false;
    gw_monitor_notify(&orders->monitor);
    gw_monitor_leave(&orders->monitor);
}

void gw_orders_collect(gw_orders *orders, uint64_t job_id) {
    gw_monitor_enter(&orders->monitor);
    orders->collect |= orders->job_id == job_id;
    gw_monitor_notify(&orders->monitor);
    gw_monitor_leave(&orders->monitor);
}

void gw_orders_end(gw_orders *orders, uint64_t job_id, const gw_error *why) {
    gw_monitor_enter(&orders->monitor);
    if (job_id == 0 || job_id == orders->job_id) {
        orders->job_id = 0;
        orders->verdict = *why;
    }
    gw_monitor_notify(&orders->monitor);
    gw_monitor_leave(&orders->monitor);
}

static gw_status check(gw_orders *orders, uint64_t job_id, bool awaits_collect, gw_error *error) {
    gw_monitor_enter(&orders->monitor);
    while (awaits_collect && orders->job_id == job_id && !orders->collect)
        gw_monitor_wait(&orders->monitor, GW_NEVER);
    bool has_ended = orders->job_id != job_id;
    if (has_ended)
        *error = orders->verdict;
    gw_monitor_leave(&orders->monitor);
    return has_ended ? gw_error_status(error) : GW_OK;
}

gw_status gw_orders_check(gw_orders *orders, uint64_t job_id, gw_error *error) {
    return check(orders, job_id, false, error);
}

gw_status gw_orders_await_collect(gw_orders *orders, uint64_t job_id, gw_error *error) {
    return check(orders, job_id, true, error);
}
