/* The local checkpoints that workers have on their disks, whichever job they work for now. */
#include "server/coordinator/core/cluster_state.h"

void gw_cluster_take_local_checkpoint(gw_cluster *cluster, gw_node *node,
                                      const Gw__LocalCheckpoint *local, gw_moment at) {
    gw_job *job = gw_cluster_job_with_id(cluster, local->job_id);
    Gw__Discard discard = GW__DISCARD__INIT;
    discard.job_id = local->job_id;
    if (job)
        discard.step = gw_job_take_local_checkpoint(job, node, local, at);
    if (local->step <= discard.step)
        gw_effects_tell(at.effects, node->peer, GW_TO_NODE(DISCARD, discard, &discard));
}
