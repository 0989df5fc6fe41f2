add_subdirectory(backend)
if(GRADWIRE_BACKENDS_ONLY)
    return()
endif()

add_subdirectory(fuzz)
add_subdirectory(support/cuda)

pkg_check_modules(cmocka REQUIRED IMPORTED_TARGET cmocka)
add_library(gw_check STATIC support/check.c)
gradwire_expose(gw_check support)
target_link_libraries(gw_check PUBLIC gw_base PkgConfig::cmocka)
target_compile_options(gw_check PUBLIC -Wno-shadow -Wno-missing-braces)

# DIRECTORY/NAME_test.c, linked with the parts that follow.
function(gradwire_test directory name)
    add_executable(${name}_test ${directory}/${name}_test.c)
    target_link_libraries(${name}_test PRIVATE gw_check ${ARGN})
    add_test(NAME ${name} COMMAND ${name}_test)
    set_tests_properties(${name} PROPERTIES LABELS ${directory} TIMEOUT 300)
endfunction()

gradwire_test(unit base)
gradwire_test(unit cluster gw_coordinator)
gradwire_test(unit codec gw_codec)
gradwire_test(unit data gw_data)
gradwire_test(unit decoder gw_cpu gw_model)
gradwire_test(unit layout gw_manifest)
gradwire_test(unit listing gw_artifact)
gradwire_test(unit picker gw_artifact)
gradwire_test(unit participant gw_exchange)
gradwire_test(unit pool gw_backend)
gradwire_test(unit rpc gw_rpc gw_wire)
gradwire_test(unit settings gw_trainer)
gradwire_test(unit shard gw_aggregator)
gradwire_test(integration artifact gw_coordinator)
gradwire_test(integration library gw_aggregator gw_coordinator gw_exchange)

add_executable(average ${PROJECT_SOURCE_DIR}/examples/average.c)
target_link_libraries(average PRIVATE gradwire_shared)

add_executable(dump_gradients support/dump_gradients.c)
target_link_libraries(dump_gradients PRIVATE gw_devices gw_trainer)

# The tests of real processes. scripts/test names a Python that has requirements.txt installed.
set(GRADWIRE_PYTHON "" CACHE FILEPATH "The Python for the integration tests; without one they are left out")
if(NOT GRADWIRE_PYTHON)
    message(STATUS "Leaving the Python tests out: GRADWIRE_PYTHON is not set")
    return()
endif()
file(GLOB scripts CONFIGURE_DEPENDS integration/test_*.py)
foreach(script ${scripts})
    cmake_path(GET script STEM name)
    add_test(NAME ${name} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
        COMMAND ${GRADWIRE_PYTHON} -m pytest -q -p no:cacheprovider ${script})
    set_tests_properties(${name} PROPERTIES
        LABELS integration TIMEOUT 900 ENVIRONMENT GRADWIRE_BUILD=${PROJECT_BINARY_DIR})
endforeach()
set_tests_properties(test_cuda PROPERTIES LABELS "integration;cuda")
