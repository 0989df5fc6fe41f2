# Sets NAME to a copy of one of the product's sources with one change. An executable that has the
# copy among its own objects leaves the original in its library.
function(gradwire_mutate name source old new)
    set(copy ${CMAKE_CURRENT_BINARY_DIR}/${name}.c)
    file(GENERATE OUTPUT ${copy}.old CONTENT "${old}")
    file(GENERATE OUTPUT ${copy}.new CONTENT "${new}")
    add_custom_command(OUTPUT ${copy}
        DEPENDS ${PROJECT_SOURCE_DIR}/${source} ${copy}.old ${copy}.new mutate.cmake
        COMMAND ${CMAKE_COMMAND} -DSOURCE=${PROJECT_SOURCE_DIR}/${source} -DOUTPUT=${copy}
            -P ${CMAKE_CURRENT_SOURCE_DIR}/mutate.cmake)
    set_source_files_properties(${copy} PROPERTIES COMPILE_OPTIONS -w)
    set(${name} ${copy} PARENT_SCOPE)
endfunction()

# Without its least size of a chunk, the planner cuts a tiny model as it would a large one.
gradwire_mutate(fine_planner common/manifest/planner.c
    "LEAST_CHUNK_VALUES (16 * GW_KIB)" "LEAST_CHUNK_VALUES 1")

add_library(gw_sim OBJECT coordinator.c disk.c exchange.c faults.c model.c network.c node.c oracle.c
    orders.c rank.c run.c saver.c scenario.c server.c steps.c thread.c trace.c trainer.c world.c
    ${fine_planner})
gradwire_expose(gw_sim .)
target_link_libraries(gw_sim PUBLIC gw_aggregator gw_coordinator gw_exchange)

add_library(gw_sim_seeds OBJECT seeds.c)
target_link_libraries(gw_sim_seeds PRIVATE gw_sim)

function(gradwire_sim_test name)
    add_test(NAME ${name} COMMAND ${ARGN})
    set_tests_properties(${name} PROPERTIES LABELS sim TIMEOUT 600)
endfunction()

add_executable(sim)
target_link_libraries(sim PRIVATE gw_sim gw_sim_seeds)
gradwire_sim_test(sim sim 1 2000)

# A planted bug. Its test passes only if one of the same seeds fails with that `complaint`.
function(gradwire_plant name complaint source old new)
    gradwire_mutate(${name} ${source} "${old}" "${new}")
    add_executable(sim_${name} ${${name}})
    target_link_libraries(sim_${name} PRIVATE gw_sim gw_sim_seeds)
    gradwire_sim_test(sim_catches_${name} sim_${name} 1 2000)
    set_tests_properties(sim_catches_${name} PROPERTIES
        PASS_REGULAR_EXPRESSION "violation at [^\n]*(${complaint})")
endfunction()

gradwire_plant(commit_without_last_report "is committed before|loss of step"
    server/coordinator/core/job_step.c
    "job->report_count < job->planned_count" "job->report_count + 1 < job->planned_count")
gradwire_plant(stale_report "is committed before|received different results"
    server/coordinator/core/job_step.c "report->generation != job->generation" "false")
gradwire_plant(stale_acceptance "before every server has accepted" server/coordinator/core/job_plan.c
    "accepted->generation != job->generation" "false")
gradwire_plant(plan_not_stored "before it is on disk" server/coordinator/core/job_plan.c
    "gw_job_store(job, at)" "(void)0")
gradwire_plant(commit_not_finished "cannot reach the job's step" server/coordinator/core/job_regroup.c
    "gw_job_catch_up(job, node, at)" "(void)0")
gradwire_plant(resend_from_overwritten_memory "holds another mean" worker/exchange/participant.c
    "p->kept && p->is_kept[chunk]" "false")
gradwire_plant(drain_without_checkpoint "with the last replica" server/coordinator/core/job_regroup.c
    "staying == 0 &&" "false &&")
gradwire_plant(holder_not_awaited "committed steps are lost" server/coordinator/core/job_replicas.c
    "at.now_ms < job->mourned_until_ms" "false")
gradwire_plant(corruption_ignored "another mean|other bits|loss of step"
    server/coordinator/core/job_step.c "report->fingerprint != job->report_fingerprint" "false")
gradwire_plant(success_at_first_leave "succeeds although" server/coordinator/core/job_ranks.c
    "job->member_count == 0 ||" "true ||")

file(GLOB machine CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/server/coordinator/core/job*.c)
foreach(name cluster effects roster)
    list(APPEND machine ${PROJECT_SOURCE_DIR}/server/coordinator/core/${name}.c)
endforeach()
set_source_files_properties(${machine} PROPERTIES COMPILE_OPTIONS -fsanitize-coverage=trace-pc)
add_library(gw_counted_machine OBJECT ${machine})
target_link_libraries(gw_counted_machine PRIVATE gw_sim)
set_target_properties(gw_counted_machine PROPERTIES EXPORT_COMPILE_COMMANDS OFF) # or linted twice
add_executable(sim_scale scale.c)
target_link_libraries(sim_scale PRIVATE gw_sim gw_counted_machine)

# Sanitizers would take minutes and gigabytes for a quarter of a million streams.
if(GRADWIRE_SANITIZE)
    gradwire_sim_test(sim_large_job sim_scale survive 128)
    gradwire_sim_test(sim_work_per_step sim_scale count 64)
else()
    gradwire_sim_test(sim_large_job sim_scale survive 1024)
    gradwire_sim_test(sim_work_per_step sim_scale count 256)
endif()
