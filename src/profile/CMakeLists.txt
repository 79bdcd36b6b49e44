tierflow_layer(profile
  SOURCES machine.cpp profile.cpp text_file.cpp training_io.cpp
  LIBRARIES tierflow_base tierflow::nvme)
target_link_libraries(tierflow_profile PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
target_compile_options(tierflow_profile PRIVATE $<$<CONFIG:Release>:-Og>)
