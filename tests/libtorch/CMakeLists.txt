# An outside project: it sees loopfuse only as a user's does. test_libtorch.py builds and runs it.
cmake_minimum_required(VERSION 3.22)
project(loopfuse_libtorch_tests LANGUAGES CXX)

find_package(loopfuse 0.1 REQUIRED)

add_library(harness OBJECT ../cpp/harness.cpp)
target_compile_features(harness PUBLIC cxx_std_20)
target_include_directories(harness PRIVATE ../../src)

add_executable(scan_tests test_arguments.cpp test_fallback.cpp test_fusion.cpp test_gpu.cpp)
set_target_properties(scan_tests PROPERTIES UNITY_BUILD ON)  # reads libtorch's headers once
target_link_libraries(scan_tests PRIVATE harness loopfuse::torch)
