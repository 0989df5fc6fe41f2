# The emulation in tests/support/cuda compiles these same files.
set(host attention.c attention_trial.c blas.c fused_attention.c host_codecs.c memory.c module.c
    operations.c staging.c transfers.c)
set(exact_kernels codecs.cu ordered_matmul.cu update.cu)
set(kernels cache.cu dropout.cu experts.cu fused_kernels.cu heads.cu layers.cu queries_and_keys.cu
    tokens.cu ${exact_kernels})
foreach(files host kernels)
    list(TRANSFORM ${files} PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/ OUTPUT_VARIABLE paths)
    set_property(GLOBAL PROPERTY gradwire_cuda_${files} ${paths})
endforeach()

if(NOT CMAKE_CUDA_COMPILER_LOADED)
    return()
endif()

add_library(gradwire-cuda MODULE ${host} blas_loader.c context.c ${kernels})
target_compile_definitions(gradwire-cuda PRIVATE GW_CUDA_IS_EMULATED=false)
target_link_libraries(gradwire-cuda PRIVATE gw_backend CUDA::cudart_static ${CMAKE_DL_LIBS})
set_target_properties(gradwire-cuda PROPERTIES BUILD_RPATH ${CUDAToolkit_LIBRARY_DIR}) # for cuBLAS
set_source_files_properties(${exact_kernels} PROPERTIES COMPILE_OPTIONS --fmad=false)
set_source_files_properties(fused_kernels.cu PROPERTIES COMPILE_OPTIONS -Xptxas=--warn-on-spills)
