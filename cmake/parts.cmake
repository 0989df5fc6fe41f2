# Lets `target`, and whatever links it, include "path/from/the/root.h" for the headers of one
# directory. The project's root is on nobody's include path, so a file that includes a header of a
# part that it does not link fails to compile.
function(gradwire_expose target directory)
    set(source ${CMAKE_CURRENT_SOURCE_DIR}/${directory})
    cmake_path(NORMAL_PATH source)
    string(REGEX REPLACE "/$" "" source ${source})
    file(RELATIVE_PATH path ${PROJECT_SOURCE_DIR} ${source})
    set(root ${PROJECT_BINARY_DIR}/include/${target})
    cmake_path(GET path PARENT_PATH parent)
    file(MAKE_DIRECTORY ${root}/${parent})
    if(NOT IS_SYMLINK ${root}/${path}) # a linter may be reading through it
        file(CREATE_LINK ${source} ${root}/${path} SYMBOLIC)
    endif()
    target_include_directories(${target} PUBLIC ${root})
    if(IS_DIRECTORY ${source}/include)
        target_include_directories(${target} PUBLIC ${source}/include)
    endif()
endfunction()

# One part of the project, as the static library gw_NAME.
#   DIRECTORY  where it is, if that is not NAME
#   SOURCES    its files there
#   KERNELS    files to compile once for each instruction set; see common/simd/isa.h
#   USES       what its headers need
#   HIDES      what only its sources need
function(gradwire_part name)
    cmake_parse_arguments(PART "" "DIRECTORY" "SOURCES;KERNELS;USES;HIDES" ${ARGN})
    if(NOT PART_DIRECTORY)
        set(PART_DIRECTORY ${name})
    endif()
    list(TRANSFORM PART_SOURCES PREPEND ${PART_DIRECTORY}/)
    list(TRANSFORM PART_KERNELS PREPEND ${PART_DIRECTORY}/)
    add_library(gw_${name} STATIC ${PART_SOURCES})
    gradwire_expose(gw_${name} ${PART_DIRECTORY})
    target_link_libraries(gw_${name} PUBLIC ${PART_USES} PRIVATE ${PART_HIDES})
    if(NOT PART_KERNELS)
        return()
    endif()

    set(instruction_sets portable)
    if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
        list(APPEND instruction_sets avx2 avx512)
    endif()
    set(avx2 -DGW_FOR_AVX2 -mavx2 -mfma -mf16c)
    set(avx512 -DGW_FOR_AVX512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma
        -mprefer-vector-width=512)
    foreach(isa ${instruction_sets})
        add_library(gw_${name}_${isa} OBJECT ${PART_KERNELS})
        target_include_directories(gw_${name}_${isa} PRIVATE ${PROJECT_BINARY_DIR}/include/gw_${name})
        target_link_libraries(gw_${name}_${isa} PRIVATE ${PART_USES} ${PART_HIDES})
        target_compile_options(gw_${name}_${isa} PRIVATE ${${isa}} ${kernel_optimization})
        target_sources(gw_${name} PRIVATE $<TARGET_OBJECTS:gw_${name}_${isa}>)
    endforeach()
endfunction()
