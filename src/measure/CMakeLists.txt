tierflow_layer(measure
  SOURCES adam.cpp bench.cpp disk_probe.cpp findings.cpp io_choice.cpp json.cpp link.cpp
          options.cpp ram.cpp scale.cpp tables.cpp timing.cpp
  LIBRARIES tierflow_device tierflow_memory tierflow_profile)
target_link_libraries(tierflow_measure PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)

# The one timed loop here must be vectorised in every build type. Optimising the rest only takes time.
target_compile_options(tierflow_measure PRIVATE $<$<CONFIG:Release>:-Og>)
set_source_files_properties(scale.cpp PROPERTIES COMPILE_OPTIONS -O3)

file(READ page.html page)
file(CONFIGURE OUTPUT measure/page.html.inc CONTENT "R\"page(@page@)page\"\n" @ONLY)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS page.html)
target_include_directories(tierflow_measure PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
