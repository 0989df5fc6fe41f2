gradwire_part(aggregator
    SOURCES aggregator.c chunk_sum.c metrics.c shard.c tenant.c
    USES gw_manifest gw_metrics gw_session)
gradwire_part(coordinator
    SOURCES clerk.c cluster.c cluster_nodes.c coordinator.c depot.c effects.c job.c job_advice.c
            job_control.c job_events.c job_faults.c job_flow.c job_members.c job_output.c job_pace.c
            job_non_finite.c
            job_plan.c job_program.c job_ranks.c job_record.c job_regroup.c job_replicas.c job_step.c
            job_watch.c journal.c logbook.c methods.c metrics.c output.c roster.c store.c tracker.c
    USES gw_artifact gw_identity gw_manifest gw_metrics
    HIDES PkgConfig::sqlite)
