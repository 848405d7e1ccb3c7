# The tests of threads, under ThreadSanitizer. Only the code that threads share is compiled again,
# and the rest of the engine is linked as it is.
if(NOT GTest_FOUND)
  add_custom_target(thread_tests)
  add_dependencies(thread_tests engine_tests)  # It says what is missing.
  return()
endif()

set(shared_by_threads "(rollout|workers|run)")
set(threaded_sources ${sources})
list(FILTER threaded_sources INCLUDE REGEX "/src/${shared_by_threads}/[^/]+$")
set(thread_test_sources ${test_sources})
list(FILTER thread_test_sources INCLUDE REGEX
  "/(threads_test|background_loop_test|sanitizers_test|thread_ranks|tiny_model)\\.cpp$")

add_executable(thread_tests EXCLUDE_FROM_ALL ${threaded_sources} ${thread_test_sources})
add_dependencies(thread_tests engine_objects)
target_sources(thread_tests PRIVATE ${KERNEL_OBJECTS})
target_link_libraries(thread_tests PRIVATE
  "$<FILTER:$<TARGET_OBJECTS:engine_objects>,EXCLUDE,/unity_src_${shared_by_threads}_[0-9]|/cmake_pch>"
  samestep_options libtorch GTest::gtest_main)
if(USE_CUDA)
  target_link_libraries(thread_tests PRIVATE ${cuda_host_objects} cuda_kernels ${CUDA_LIBRARIES})
endif()
target_compile_options(thread_tests PRIVATE -O0 -g1 -fsanitize=thread)
target_link_options(thread_tests PRIVATE -fsanitize=thread)
target_precompile_headers(thread_tests PRIVATE <ATen/core/Tensor.h> <gtest/gtest.h>)
set_target_properties(thread_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
# clang-tidy checks each file once, with the flags of its ordinary build.
set_target_properties(thread_tests PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
