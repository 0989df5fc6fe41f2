add_executable(gpt2_speed gpt2_speed.c)
target_link_libraries(gpt2_speed PRIVATE gw_devices gw_model)
