# The CUDA kernels' own source, compiled as C++ and run by tests/cuda/emulator. It needs no toolkit.
if(NOT GTest_FOUND)
  return()
endif()

set(sanitizers -fsanitize=address,alignment -fno-sanitize-recover=all)
set(emulation_flags ${sanitizers} -g1 -fno-strict-aliasing -Wno-unknown-pragmas)

# The emulator switches stacks, so it is not instrumented. Its headers are, as part of the kernels.
file(GLOB emulator_sources CONFIGURE_DEPENDS tests/cuda/emulator/*.cpp)
add_library(cuda_emulator OBJECT EXCLUDE_FROM_ALL ${emulator_sources})
target_include_directories(cuda_emulator PUBLIC tests/cuda)
target_link_libraries(cuda_emulator PUBLIC samestep_options)
target_compile_options(cuda_emulator PRIVATE -O3)

list(FILTER cuda_kernel_sources EXCLUDE REGEX "/launch\\.cu$")
set_source_files_properties(${cuda_kernel_sources} PROPERTIES LANGUAGE CXX)
add_library(cuda_kernels_emulated OBJECT EXCLUDE_FROM_ALL ${cuda_kernel_sources})
target_link_libraries(cuda_kernels_emulated PUBLIC cuda_emulator)
target_compile_options(cuda_kernels_emulated PRIVATE ${emulation_flags})
# Where Linux randomises addresses widely, it can load a PIE onto AddressSanitizer's own memory.
target_link_options(cuda_kernels_emulated INTERFACE ${sanitizers} $<$<PLATFORM_ID:Linux>:-no-pie>)

file(GLOB cuda_test_sources CONFIGURE_DEPENDS tests/cuda/*.cpp)
add_executable(cuda_tests EXCLUDE_FROM_ALL ${cuda_test_sources})
set(below_backends "/unity_src_(core|kernels|ops|ops_checks|ops_portable|ops_tuning)_[0-9]")
target_link_libraries(cuda_tests PRIVATE
  "$<FILTER:$<TARGET_OBJECTS:engine_objects>,INCLUDE,${below_backends}>"
  cuda_ops cuda_kernels_emulated cuda_emulator host_device libtorch GTest::gtest_main)
target_include_directories(cuda_tests PRIVATE tests)
target_compile_options(cuda_tests PRIVATE -O0)
target_precompile_headers(cuda_tests PRIVATE <ATen/core/Tensor.h> <gtest/gtest.h>)
compile_in_batches(cuda_tests)
# It has kernels of its own.
set_source_files_properties(tests/cuda/emulator_test.cpp PROPERTIES
  COMPILE_OPTIONS "${emulation_flags}" SKIP_PRECOMPILE_HEADERS ON)
