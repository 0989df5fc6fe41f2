# For find_package(gradwire): defines the target gradwire::gradwire.
include("${CMAKE_CURRENT_LIST_DIR}/gradwire-targets.cmake")
