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
gradwire_part(module DIRECTORY backend SOURCES module.c USES gw_codec HIDES ${CMAKE_DL_LIBS})
gradwire_part(devices DIRECTORY backend SOURCES select.c USES gw_backend gw_module HIDES gw_cpu)
add_subdirectory(backend/cuda)
gradwire_part(model
    SOURCES activations.c decoder.c generator.c linear.c mlp.c parameters.c replica.c router.c
    USES gw_backend)

if(GRADWIRE_BACKENDS_ONLY)
    return()
endif()

gradwire_part(exchange
    SOURCES duties.c exchange.c links.c membership.c meter.c outbox.c participant.c program.c
            residuals.c tenure.c vigil.c window.c
    USES gw_manifest gw_module gw_session)
gradwire_part(member
    SOURCES custody.c engagement.c resume.c station.c
    USES gw_artifact gw_identity)
gradwire_part(elastic
    SOURCES bundle.c enlistment.c errands.c identity.c orders.c steps.c
    USES gw_exchange gw_member
    HIDES gw_formats)

# libgradwire, for other programs: the same objects, with only the public headers and their symbols.
add_library(gradwire_shared SHARED $<TARGET_OBJECTS:gw_exchange> $<TARGET_OBJECTS:gw_elastic>)
target_link_libraries(gradwire_shared PRIVATE gw_manifest gw_member gw_module)
target_include_directories(gradwire_shared
    INTERFACE elastic/include exchange/include ${PROJECT_SOURCE_DIR}/common/base/include)
set_target_properties(gradwire_shared PROPERTIES OUTPUT_NAME gradwire SOVERSION 0)

gradwire_part(data
    SOURCES corpus.c digest_cache.c itinerary.c loader.c roots.c shards.c signatures.c
            token_digest.c token_file.c token_format.c verifier.c
    USES gw_formats
    HIDES gw_wire)
gradwire_part(huggingface
    SOURCES json_file.c model_config.c pretrained.c weight_files.c
    USES gw_formats gw_model
    HIDES PkgConfig::jansson)
gradwire_part(trainer
    SOURCES data_digest.c data_input.c demands.c feed.c inputs.c model_input.c weights.c
            identity.c metrics.c orders.c reports.c saver.c schedule.c
            sharing.c snapshot.c steps.c supplies.c trainer.c worker.c
    USES gw_data gw_exchange gw_huggingface gw_member gw_metrics gw_model
    HIDES PkgConfig::jansson)
