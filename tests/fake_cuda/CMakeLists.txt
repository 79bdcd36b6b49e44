# The stand-in GPU of scripts/fake-cuda.
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

# It has the driver's file name, so that PyTorch's dlopen of the driver finds it too.
add_library(fake_cuda_runtime SHARED card.cpp driver.cpp runtime.cpp)
set_target_properties(fake_cuda_runtime PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 CXX_VISIBILITY_PRESET default)
target_include_directories(fake_cuda_runtime SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})

add_library(fake_cuda_kernels OBJECT kernels.cpp)
target_include_directories(fake_cuda_kernels PRIVATE ${PROJECT_SOURCE_DIR}/kernels/include)
target_link_libraries(fake_cuda_kernels PUBLIC fake_cuda_runtime tierflow::cpu_adam
  PRIVATE tierflow_arithmetic)

# tierflow links CUDA statically, where preloading cannot reach. So a program gets a twin in this
# folder: the same objects, linked with the stand-in ahead of the real kernels and runtime.
function(fake_cuda_twin original)
  if(NOT TARGET ${original})
    return()
  endif()
  set(twin fake_cuda_${original})
  get_target_property(type ${original} TYPE)
  if(type STREQUAL "MODULE_LIBRARY")
    add_library(${twin} MODULE $<TARGET_OBJECTS:${original}>)
    get_target_property(suffix ${original} SUFFIX)
    set_target_properties(${twin} PROPERTIES PREFIX "" SUFFIX ${suffix})
  else()
    add_executable(${twin} ${ARGN} $<TARGET_OBJECTS:${original}>)
  endif()
  set_target_properties(${twin} PROPERTIES OUTPUT_NAME ${original})
  get_target_property(libraries ${original} LINK_LIBRARIES)
  target_link_libraries(${twin} PRIVATE fake_cuda_kernels fake_cuda_runtime ${libraries})
  target_link_options(${twin} PRIVATE $<TARGET_PROPERTY:${original},LINK_OPTIONS>)
endfunction()

# A twin links the libraries of its original, whose imported targets are not visible here.
find_package(GTest QUIET)
find_package(CLI11 QUIET)
find_package(nlohmann_json QUIET)

fake_cuda_twin(_core)
fake_cuda_twin(core_test)
# Only a rehearsal of scripts/gpu-check runs these.
foreach(program kernels_test device_adam_bench tierflow-bench)
  fake_cuda_twin(${program} EXCLUDE_FROM_ALL)
endforeach()

if(TARGET fake_cuda_core_test)
  include(GoogleTest)
  gtest_discover_tests(fake_cuda_core_test TEST_PREFIX stand-in/ TEST_FILTER *cuda*:*Cuda*
    DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES)
endif()

# clang-tidy looks for its settings above the joined source, which is in the build folder.
configure_file(.clang-tidy .clang-tidy COPYONLY)
