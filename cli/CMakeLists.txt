add_executable(gradwire
    eval.c local_model.c sample.c sampler.c transcript.c
    main.c bar.c client.c contact.c courier.c flags.c output.c role.c
    event_view.c job_view.c progress_view.c
    child.c local_cluster.c signals.c
    bench_reduce.c checkpoint.c coordinator.c distribute.c drain.c fetch.c receive.c server.c status.c submit.c
    train.c wait.c worker.c)
gradwire_expose(gradwire .)
target_link_libraries(gradwire
    PRIVATE gw_aggregator gw_coordinator gw_devices gw_trainer PkgConfig::jansson)
set_source_files_properties(bench_reduce.c PROPERTIES COMPILE_OPTIONS -O3) # vectorises its check

# All that a user runs, without the tests.
add_custom_target(program DEPENDS gradwire)
if(TARGET gradwire-cuda)
    add_dependencies(program gradwire-cuda)
endif()
