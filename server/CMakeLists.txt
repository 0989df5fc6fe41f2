gradwire_part(aggregator
    SOURCES aggregator.c chunk_sum.c metrics.c reducer.c shard.c
    USES gw_manifest gw_metrics gw_session)
gradwire_part(coordinator
    SOURCES core/cluster.c core/cluster_nodes.c core/effects.c core/job.c core/job_advice.c
            core/job_control.c core/job_events.c core/job_faults.c core/job_flow.c
            core/job_members.c core/job_non_finite.c core/job_output.c core/job_pace.c
            core/job_plan.c core/job_program.c core/job_ranks.c core/job_record.c
            core/job_regroup.c core/job_replicas.c core/job_step.c core/job_watch.c core/roster.c
            core/tracker.c service/coordinator.c service/methods.c service/metrics.c
            storage/clerk.c storage/depot.c storage/journal.c storage/logbook.c storage/output.c
            storage/store.c
    USES gw_artifact gw_identity gw_manifest gw_metrics
    HIDES PkgConfig::sqlite)
