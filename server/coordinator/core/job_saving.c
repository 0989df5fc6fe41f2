/* Saving a step between plans, with several workers at once. */
#include <inttypes.h>

#include "server/coordinator/core/job_parts.h"

bool gw_job_absorb_failed_stripe(gw_job *job, gw_node *node, const Gw__Notice *notice,
                                 gw_moment at) {
    if (!gw_checkpoints_drop_stripe(&job->checkpoints, node, notice->unsaved_step))
        return false;
    gw_job_log(job->spec.name, GW_LOG_INFO, at, "step=%" PRIu64 " saving without %s: %s",
               job->replica.step, node->label, notice->text);
    return true;
}
