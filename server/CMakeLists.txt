gradwire_part(aggregator SOURCES aggregator.c chunk_sum.c shard.c tenant.c USES gw_manifest gw_session)
gradwire_part(coordinator
    SOURCES cluster.c coordinator.c effects.c job.c job_start.c job_step.c job_watch.c roster.c store.c
    USES gw_manifest gw_rpc gw_settings
    HIDES PkgConfig::sqlite)
