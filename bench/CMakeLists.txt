add_executable(step_speed step_speed.c)
target_link_libraries(step_speed PRIVATE gw_devices gw_model)

if(GRADWIRE_BACKENDS_ONLY OR NOT GRADWIRE_TESTS)
    return()
endif()

add_executable(matmul_speed matmul_speed.c)
target_link_libraries(matmul_speed PRIVATE gw_devices)

add_executable(slow_switch slow_switch.c)
target_link_libraries(slow_switch PRIVATE gw_base)

pkg_check_modules(ompi IMPORTED_TARGET ompi-c)
if(ompi_FOUND)
    add_executable(mpi_reduce mpi_reduce.c)
    target_link_libraries(mpi_reduce PRIVATE PkgConfig::ompi)
endif()
