# The CUDA backend's own sources, compiled for the host against the headers in include/. The module
# is never installed, and is loaded only where GRADWIRE_CUDA_MODULE names it.
if(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    message(STATUS "Skipping the CUDA emulation: its fibers are written for x86-64")
    return()
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_EXTENSIONS OFF)
get_property(host GLOBAL PROPERTY gradwire_cuda_host)
get_property(kernels GLOBAL PROPERTY gradwire_cuda_kernels)
foreach(kernel ${kernels})
    cmake_path(GET kernel STEM name)
    set(wrapper ${CMAKE_CURRENT_BINARY_DIR}/${name}_on_host.cc)
    file(CONFIGURE OUTPUT ${wrapper} CONTENT "#include \"${kernel}\"\n")
    list(APPEND wrappers ${wrapper})
endforeach()

add_library(emulated-cuda MODULE ${host} ${wrappers}
    blas.cc blas_loader.c blocks.cc context.cc memory.cc ptx.cc streams.cc)
target_include_directories(emulated-cuda PRIVATE include)
target_compile_definitions(emulated-cuda PRIVATE GW_CUDA_IS_EMULATED=true)
target_link_libraries(emulated-cuda PRIVATE gw_backend)
set_target_properties(emulated-cuda PROPERTIES
    CXX_VISIBILITY_PRESET hidden LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

# A misaligned access faults on a GPU, so it traps here. AddressSanitizer cannot follow fibers.
set_source_files_properties(${wrappers} blocks.cc ptx.cc PROPERTIES COMPILE_OPTIONS
    "-O2;-fno-strict-aliasing;-Wno-unknown-pragmas;-fno-sanitize=all;-fsanitize=alignment;-fsanitize-undefined-trap-on-error")

add_test(NAME backend_emulated_cuda COMMAND backend_check cuda:1)
set_tests_properties(backend_emulated_cuda PROPERTIES
    LABELS "backend;cuda" TIMEOUT 900 ENVIRONMENT GRADWIRE_CUDA_MODULE=$<TARGET_FILE:emulated-cuda>)

add_test(NAME backend_without_kernels COMMAND backend_check cuda:1 staging)
set_tests_properties(backend_without_kernels PROPERTIES LABELS "backend;cuda" TIMEOUT 300 ENVIRONMENT
    "GRADWIRE_CUDA_MODULE=$<TARGET_FILE:emulated-cuda>;GRADWIRE_EMULATION_NO_KERNELS=codecs")

# The device notices either mistake when it is opened, and then its unfused attention passes.
foreach(mistake fragment barrier)
    add_test(NAME wrong_${mistake}_is_caught COMMAND backend_check cuda:1 "attention(3, 65")
    set_tests_properties(wrong_${mistake}_is_caught PROPERTIES LABELS "backend;cuda" TIMEOUT 300
        PASS_REGULAR_EXPRESSION "gives wrong numbers.*2 passed, 0 failed on cuda/.*/unfused"
        ENVIRONMENT
        "GRADWIRE_CUDA_MODULE=$<TARGET_FILE:emulated-cuda>;GRADWIRE_EMULATION_FLAW=${mistake}")
endforeach()

add_executable(emulation_test emulation_test.cc blas.cc blocks.cc memory.cc ptx.cc streams.cc)
target_include_directories(emulation_test PRIVATE include)
target_link_libraries(emulation_test PRIVATE gw_base)
add_test(NAME emulation_is_strict COMMAND emulation_test)
set_tests_properties(emulation_is_strict PROPERTIES LABELS cuda TIMEOUT 300)
