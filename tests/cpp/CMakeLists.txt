file(GLOB test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(loopfuse_tests ${test_sources})
# The tests take far longer to optimise than to run.
target_compile_options(loopfuse_tests PRIVATE -O0 -Wall -Wextra -Wno-missing-field-initializers)
target_link_libraries(loopfuse_tests PRIVATE loopfuse_core)
add_test(NAME core COMMAND loopfuse_tests)
