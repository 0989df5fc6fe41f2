add_executable(gradwire
    main.c flags.c output.c

    # The commands.
    run.c up.c token.c train.c coordinator.c server.c worker.c
    submit.c jobs.c nodes.c status.c watch.c logs.c wait.c fetch.c
    job_control.c checkpoint.c drain.c completion.c
    distribute.c receive.c eval.c sample.c bench_reduce.c certs.c

    # Calls to a coordinator.
    client/channel.c client/client.c client/join.c client/log_reader.c client/own_cluster.c
    client/status_list.c client/transfer_client.c
    # What people see.
    view/bar.c view/event_view.c view/job_view.c view/log_view.c view/node_view.c
    view/progress_view.c view/table.c view/words.c
    view/curve.c view/dashboard.c view/frame.c view/terminal.c
    # This process and its children.
    process/child.c process/keeper.c process/local_cluster.c process/merged_output.c
    process/program.c process/run_output.c process/signals.c
    # A model on this machine.
    model/forecast.c model/hub.c model/local_model.c model/python.c model/sampler.c
    model/text_data.c model/transcript.c)
gradwire_expose(gradwire .)
target_link_libraries(gradwire
    PRIVATE gw_aggregator gw_coordinator gw_daemon gw_devices gw_trainer gw_trust OpenSSL::SSL
            PkgConfig::jansson)
set_source_files_properties(bench_reduce.c PROPERTIES COMPILE_OPTIONS -O3) # vectorises its check

# All that a user runs, without the tests.
add_custom_target(program DEPENDS gradwire)
if(TARGET gradwire-cuda)
    add_dependencies(program gradwire-cuda)
endif()
