if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "Release or Debug" FORCE)
endif()
set(CMAKE_C_FLAGS_RELEASE -O2)
if(NOT SKBUILD) # a wheel's binaries are stripped
    string(APPEND CMAKE_C_FLAGS_RELEASE " -g")
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

add_compile_definitions(_GNU_SOURCE GW_VERSION="${PROJECT_VERSION}")

# Results must not depend on whether a compiler fuses a multiplication into an addition.
set(host_options -ffp-contract=off -fno-math-errno -Wall -Wextra -Wshadow -Wno-unused-parameter
    -Wno-missing-field-initializers)
if(GRADWIRE_WERROR)
    list(APPEND host_options -Werror)
endif()
if(GRADWIRE_SANITIZE)
    set(sanitize -fsanitize=${GRADWIRE_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
    list(APPEND host_options ${sanitize} -O1)
    add_link_options(${sanitize})
else()
    set(kernel_optimization -O3)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:${host_options}>"
    "$<$<COMPILE_LANGUAGE:C>:-Wconversion;-Wstrict-prototypes;-Wmissing-prototypes;-Wvla>")
