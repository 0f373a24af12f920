find_package(doctest QUIET)
if(NOT doctest_FOUND)
  # Everything else still builds, but the tests must not seem to pass.
  add_test(NAME install_doctest_and_run_make_clean COMMAND "${CMAKE_COMMAND}" -E false)
  return()
endif()

file(GLOB test_sources CONFIGURE_DEPENDS */test_*.cpp support/*.cpp)
list(FILTER test_sources EXCLUDE REGEX "/libtorch/[^/]*$")  # a project of its own
add_executable(loopfuse_tests ${test_sources})
# The tests take far longer to optimise than to run.
target_compile_options(loopfuse_tests PRIVATE -O0 -Wall -Wextra -Wno-missing-field-initializers)
target_link_libraries(loopfuse_tests PRIVATE loopfuse_core doctest::doctest)
add_test(NAME core COMMAND loopfuse_tests)
set_tests_properties(core PROPERTIES ENVIRONMENT "LOOPFUSE_CACHE=${PROJECT_BINARY_DIR}/test-cache")
