cmake_minimum_required(VERSION 3.22)
project(conv_gru LANGUAGES CXX)

find_package(loopfuse 0.1 REQUIRED)

add_executable(conv_gru conv_gru.cpp)
target_link_libraries(conv_gru PRIVATE loopfuse::torch)
