# An outside project: it sees loopfuse only as a user's does. test_libtorch.py builds and runs it.
cmake_minimum_required(VERSION 3.22)
project(loopfuse_libtorch_tests LANGUAGES CXX)

find_package(loopfuse 0.1 REQUIRED)
find_package(doctest REQUIRED)

# Apart from the rest, since it defines a macro before doctest's header is read.
add_library(doctest_main OBJECT ../support/doctest_main.cpp)
target_link_libraries(doctest_main PUBLIC doctest::doctest)

add_executable(scan_tests test_arguments.cpp test_fallback.cpp test_fusion.cpp test_gpu.cpp
               test_rebuilds.cpp)
set_target_properties(scan_tests PROPERTIES UNITY_BUILD ON)  # reads libtorch's headers once
target_link_libraries(scan_tests PRIVATE doctest_main loopfuse::torch)
