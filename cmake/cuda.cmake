# Enables CUDA if its toolkit is there. The program works without it, on CPUs.
if(GRADWIRE_CUDA)
    include(CheckLanguage)
    set(ENV{PATH} "$ENV{PATH}:/usr/local/cuda/bin") # NVIDIA's installers leave it off the PATH
    check_language(CUDA)
endif()
if(NOT GRADWIRE_CUDA)
    return()
elseif(NOT CMAKE_CUDA_COMPILER)
    message(STATUS "Leaving CUDA out, since no working nvcc was found: this build will refuse GPUs")
    return()
endif()

# Machine code for Turing, Ampere and Hopper, and PTX from which the driver compiles for later
# chips. scripts/wheel adds machine code for Blackwell, which toolkits before 12.8 cannot make.
if(NOT CMAKE_CUDA_ARCHITECTURES)
    set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90)
endif()
enable_language(CUDA)
find_package(CUDAToolkit 11.8 REQUIRED)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_FLAGS_RELEASE "-O3 -lineinfo")
if(GRADWIRE_WERROR)
    string(APPEND CMAKE_CUDA_FLAGS " --Werror all-warnings")
endif()
