#include "server/aggregator/metrics.h"

void gw_server_metrics_describe(const gw_server_metrics *metrics, gw_server_load load,
                                gw_page *page) {
    gw_page_value(page, "gradwire_server_jobs", "Jobs whose plans it has.", (double)load.jobs);
    gw_page_value(page, "gradwire_server_memory_limit_bytes", "Its --memory.",
                  (double)load.memory_bytes);
    gw_page_value(page, "gradwire_server_memory_reserved_bytes", "What jobs have reserved of it.",
                  (double)load.reserved_bytes);
    gw_page_family(page, "gradwire_server_plans_total", "Plans that it was given.");
    gw_page_sample(page, GW_LABELS("outcome", "accepted"), (double)metrics->plans_accepted);
    gw_page_sample(page, GW_LABELS("outcome", "refused"), (double)metrics->plans_refused);
    gw_page_value(page, "gradwire_server_received_bytes_total", "Contributions that it summed.",
                  (double)metrics->received_bytes);
    gw_page_value(page, "gradwire_server_sent_bytes_total", "Results, to all workers.",
                  (double)metrics->sent_bytes);
    gw_page_histogram(page, "gradwire_server_sum_seconds", "Decoding and adding one contribution.",
                      &metrics->sums);
    gw_page_histogram(page, "gradwire_server_chunk_seconds",
                      "From a chunk's contribution for slot 0 to its result.", &metrics->chunks);
}
