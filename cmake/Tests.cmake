find_package(GTest QUIET)
if(NOT GTest_FOUND)
  add_custom_target(engine_tests
    COMMAND "${CMAKE_COMMAND}" -E echo
      "The C++ tests need GoogleTest: apt install libgtest-dev, or brew install googletest."
    COMMAND "${CMAKE_COMMAND}" -E false)
  return()
endif()

file(GLOB test_sources CONFIGURE_DEPENDS tests/cpp/*.cpp)
add_executable(engine_tests EXCLUDE_FROM_ALL ${test_sources})
target_link_libraries(engine_tests PRIVATE samestep GTest::gtest_main)
target_compile_options(engine_tests PRIVATE -O0)
target_precompile_headers(engine_tests PRIVATE
  <ATen/core/Tensor.h> <gtest/gtest.h> <nlohmann/json.hpp>)
