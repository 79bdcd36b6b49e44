find_package(GTest REQUIRED)
include(GoogleTest)

# Optimising the tests themselves takes longer than it saves.
add_compile_options($<$<CONFIG:Release>:-Og>)

# tierflow_test(<target> SOURCES ... LIBRARIES ...)
function(tierflow_test target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  add_executable(${target} ${arg_SOURCES})
  target_link_libraries(${target} PRIVATE ${arg_LIBRARIES} GTest::gtest_main)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  gtest_discover_tests(${target} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES)
endfunction()

add_subdirectory(cpu_adam)
add_subdirectory(nvme)
add_subdirectory(kernels)

# One program for all of src/, since each more costs a link in three builds.
tierflow_test(core_test
  SOURCES
    advise/doctor_test.cpp
    advise/forecast_test.cpp
    advise/traffic_test.cpp
    base/size_test.cpp
    checkpoint/durability_test.cpp
    checkpoint/fuzz_target.cpp
    checkpoint/resume_test.cpp
    checkpoint/damage_test.cpp
    device/device_test.cpp
    measure/bench_test.cpp
    plan/plan_test.cpp
    plan/shard_plan_test.cpp
    profile/profile_test.cpp
    runtime/api_test.cpp
    runtime/card_test.cpp
    runtime/disk_test.cpp
    runtime/failure_test.cpp
    runtime/growth_test.cpp
    runtime/frozen_test.cpp
    runtime/placement_test.cpp
    runtime/schedule_test.cpp
    runtime/sums_test.cpp
    runtime/workload.cpp
    shard/disagreement_test.cpp
    shard/stages_test.cpp
    store/window_test.cpp
  LIBRARIES tierflow_shard tierflow_advise)
# Short and reordered transfers are injected below the dispatcher.
target_include_directories(core_test PRIVATE ${PROJECT_SOURCE_DIR}/nvme/src)

if(TARGET tierflow_nccl)
  tierflow_test(nccl_test SOURCES shard/nccl_test.cpp LIBRARIES tierflow::nccl tierflow_device)
endif()
