# What `cmake --install` and the Python wheel hold. Both may be moved as a whole.

set(exports ${CMAKE_CURRENT_LIST_DIR}/exports.map)
target_link_options(gradwire_shared PRIVATE LINKER:--version-script=${exports})
set_property(TARGET gradwire_shared APPEND PROPERTY LINK_DEPENDS ${exports})

set(binaries gradwire gradwire_shared)
if(TARGET gradwire-cuda)
    list(APPEND binaries gradwire-cuda)
endif()
# Libraries from outside the loader's path, as conda's and the CUDA Toolkit's are, stay in reach.
if(NOT DEFINED CMAKE_INSTALL_RPATH_USE_LINK_PATH)
    set_target_properties(${binaries} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
    set(cublas_places ${CUDAToolkit_LIBRARY_DIR})
endif()
# The module loads cuBLAS by its name. pip puts versions 12 and 13 in these places.
if(SKBUILD)
    list(PREPEND cublas_places $ORIGIN/../../nvidia/cublas/lib $ORIGIN/../../nvidia/cu13/lib)
endif()
if(TARGET gradwire-cuda)
    set_property(TARGET gradwire-cuda APPEND PROPERTY INSTALL_RPATH ${cublas_places})
endif()

# The layout that python/gradwire/_paths.py expects. A wheel cannot hold links.
if(SKBUILD)
    install(TARGETS ${binaries} RUNTIME DESTINATION bin LIBRARY DESTINATION lib NAMELINK_SKIP)
    return()
endif()

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
set(staged ${PROJECT_BINARY_DIR}/package)
file(MAKE_DIRECTORY ${staged})

install(TARGETS gradwire)
install(TARGETS gradwire_shared EXPORT gradwire INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
file(GLOB headers CONFIGURE_DEPENDS common/base/include/gradwire/*.h worker/*/include/gradwire/*.h)
install(FILES ${headers} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/gradwire)
install(DIRECTORY proto/gradwire DESTINATION ${CMAKE_INSTALL_DATADIR}/gradwire/proto
    FILES_MATCHING PATTERN *.proto)

# The library looks for the module beside itself, and the program in ../lib. Where libraries go to
# lib64 or to a multiarch directory, a link leads from the one to the other.
if(TARGET gradwire-cuda)
    install(TARGETS gradwire-cuda DESTINATION ${CMAKE_INSTALL_LIBDIR})
    cmake_path(SET sibling NORMALIZE ${CMAKE_INSTALL_BINDIR}/../lib)
    cmake_path(SET full_sibling NORMALIZE ${CMAKE_INSTALL_FULL_BINDIR}/../lib)
    file(RELATIVE_PATH way ${full_sibling} ${CMAKE_INSTALL_FULL_LIBDIR})
    if(way)
        file(CREATE_LINK ${way}/libgradwire-cuda.so ${staged}/libgradwire-cuda.so SYMBOLIC)
        install(FILES ${staged}/libgradwire-cuda.so DESTINATION ${sibling})
    endif()
endif()

file(RELATIVE_PATH pc_to_prefix ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_PREFIX}/)
string(REGEX REPLACE "/$" "" pc_to_prefix ${pc_to_prefix})
file(RELATIVE_PATH prefix_to_lib ${CMAKE_INSTALL_PREFIX}/ ${CMAKE_INSTALL_FULL_LIBDIR})
file(RELATIVE_PATH prefix_to_include ${CMAKE_INSTALL_PREFIX}/ ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(${CMAKE_CURRENT_LIST_DIR}/gradwire.pc.in ${staged}/gradwire.pc @ONLY)
install(FILES ${staged}/gradwire.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

# The target's include directories are in the source tree, which the package must not name.
get_target_property(includes gradwire_shared INTERFACE_INCLUDE_DIRECTORIES)
set_target_properties(gradwire_shared PROPERTIES
    EXPORT_NAME gradwire INTERFACE_INCLUDE_DIRECTORIES "$<BUILD_INTERFACE:${includes}>")
set(package ${CMAKE_INSTALL_LIBDIR}/cmake/gradwire)
install(EXPORT gradwire NAMESPACE gradwire:: FILE gradwire-targets.cmake DESTINATION ${package})
# A program written against one release works with every later one.
write_basic_package_version_file(${staged}/gradwire-config-version.cmake
    COMPATIBILITY AnyNewerVersion)
install(FILES ${CMAKE_CURRENT_LIST_DIR}/gradwire-config.cmake ${staged}/gradwire-config-version.cmake
    DESTINATION ${package})
