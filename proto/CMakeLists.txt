# protobuf-c spells the package into every C name (Gradwire__V1__Plan). The encoding of a message
# does not hold it, so the C code is generated from copies in the package `gw` (Gw__Plan).
set(copies ${CMAKE_CURRENT_BINARY_DIR}/renamed)
set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated})
foreach(name common aggregator artifact coordinator record)
    set(path gradwire/v1/${name})
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${path}.proto)
    file(READ ${path}.proto text)
    string(REPLACE "package gradwire.v1;" "package gw;" text "${text}")
    file(CONFIGURE OUTPUT ${copies}/${path}.proto CONTENT "${text}" @ONLY)
    list(APPEND inputs ${copies}/${path}.proto)
    list(APPEND outputs ${generated}/${path}.pb-c.c ${generated}/${path}.pb-c.h)
endforeach()
add_custom_command(OUTPUT ${outputs} DEPENDS ${inputs}
    COMMAND ${PROTOC} --plugin=${PROTOC_GEN_C} -I ${copies} --c_out=${generated} ${inputs})

add_library(gw_proto STATIC ${outputs})
target_include_directories(gw_proto SYSTEM PUBLIC ${generated})
target_link_libraries(gw_proto PUBLIC PkgConfig::protobuf_c)
target_compile_options(gw_proto PRIVATE -w)
