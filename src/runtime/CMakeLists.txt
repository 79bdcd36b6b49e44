tierflow_layer(runtime SOURCES arguments.cpp core.cpp core_room.cpp core_sums.cpp runtime.cpp settings.cpp LIBRARIES tierflow_checkpoint)

# What programs link: the public headers, and none of src/.
add_library(tierflow INTERFACE)
add_library(tierflow::tierflow ALIAS tierflow)
target_include_directories(tierflow INTERFACE ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(tierflow INTERFACE tierflow::cpu_adam $<LINK_ONLY:tierflow_shard>)
target_compile_features(tierflow INTERFACE cxx_std_20)
