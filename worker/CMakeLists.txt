gradwire_part(backend SOURCES device.c pool.c USES gw_codec)

if(TARGET oneDNN)
    set(gemm SOURCES gemm_onednn.c HIDES oneDNN)
else()
    set(gemm SOURCES gemm_plain.c)
endif()
gradwire_part(cpu DIRECTORY backend/cpu ${gemm}
    SOURCES attention.c cpu.c layers.c matmul.c update.c
    KERNELS kernels.c
    USES gw_backend
    HIDES OpenMP::OpenMP_C)
gradwire_part(devices DIRECTORY backend SOURCES select.c USES gw_backend HIDES gw_cpu ${CMAKE_DL_LIBS})
add_subdirectory(backend/cuda)
gradwire_part(model
    SOURCES activations.c decoder.c generator.c linear.c mlp.c parameters.c replica.c router.c
    USES gw_backend)

if(GRADWIRE_BACKENDS_ONLY)
    return()
endif()

set(exchange_sources duties.c exchange.c links.c membership.c meter.c outbox.c participant.c
    tenure.c vigil.c)
gradwire_part(exchange SOURCES ${exchange_sources} USES gw_manifest gw_session)

# libgradwire, for other programs: the same objects, with only the public header and its symbols.
add_library(gradwire_shared SHARED $<TARGET_OBJECTS:gw_exchange>)
target_link_libraries(gradwire_shared PRIVATE gw_manifest gw_session)
target_include_directories(gradwire_shared
    INTERFACE exchange/include ${PROJECT_SOURCE_DIR}/common/base/include)
set_target_properties(gradwire_shared PROPERTIES OUTPUT_NAME gradwire SOVERSION 0)

gradwire_part(data
    SOURCES corpus.c itinerary.c loader.c roots.c shards.c token_format.c
    USES gw_formats
    HIDES gw_wire)
gradwire_part(trainer
    SOURCES data_input.c demands.c feed.c inputs.c model_input.c pretrained.c weights.c
            json_file.c model_config.c weight_files.c
            engagement.c identity.c metrics.c orders.c reports.c resume.c saver.c schedule.c
            sharing.c snapshot.c steps.c supplies.c trainer.c worker.c
    USES gw_artifact gw_data gw_exchange gw_formats gw_metrics gw_model gw_records gw_settings
    HIDES PkgConfig::jansson)
