cmake_minimum_required(VERSION 3.22)
project(loopfuse VERSION 0.1.0 LANGUAGES CXX)

option(LOOPFUSE_PYTHON "Build the Python extension" OFF)
option(LOOPFUSE_TESTS "Build the C++ tests, and verify the IR after every pass" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
find_package(Threads REQUIRED)

# Generated code includes no file at run time, so the kernel headers travel inside the library.
file(GLOB kernel_headers CONFIGURE_DEPENDS src/kernels/*.h)
set(embedded "${PROJECT_BINARY_DIR}/embedded.cpp")
add_custom_command(
  OUTPUT "${embedded}"
  COMMAND "${CMAKE_COMMAND}" "-DFOLDER=${PROJECT_SOURCE_DIR}/src/kernels" "-DOUTPUT=${embedded}"
          -P "${PROJECT_SOURCE_DIR}/cmake/embed.cmake"
  DEPENDS ${kernel_headers} cmake/embed.cmake
  VERBATIM)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
list(FILTER sources EXCLUDE REGEX "/src/(bindings|libtorch|products)/[^/]*$")
add_library(loopfuse_core STATIC ${sources} "${embedded}")
target_include_directories(loopfuse_core PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/src>")
target_compile_options(loopfuse_core PRIVATE -Wall -Wextra -Wno-missing-field-initializers)
# Parsing these is a third of the build.
target_precompile_headers(loopfuse_core PRIVATE <algorithm> <chrono> <deque> <filesystem> <functional>
                          <map> <mutex> <numeric> <optional> <set> <span> <sstream> <string> <variant>)
target_link_libraries(loopfuse_core PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

if(NOT CMAKE_BUILD_TYPE)
  # A parent project may choose no build type, and part of every kernel's work is done here.
  target_compile_options(loopfuse_core PRIVATE -O2)
endif()

# Matrix products are built ahead of time, once per instruction set, and chosen at run time.
function(add_product_kernels name)
  add_library(loopfuse_${name} OBJECT src/products/product.cpp)
  target_include_directories(loopfuse_${name} PRIVATE src)
  target_compile_definitions(loopfuse_${name} PRIVATE LOOPFUSE_PRODUCT_KERNELS=${name}_products)
  target_compile_options(loopfuse_${name} PRIVATE -O2 -ffp-contract=fast -Wall -Wextra -Wno-psabi ${ARGN})
  target_sources(loopfuse_core PRIVATE $<TARGET_OBJECTS:loopfuse_${name}>)
endfunction()
add_product_kernels(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_product_kernels(avx2 -mavx2 -mfma -mtune=haswell)
  add_product_kernels(avx512 -mavx512f -mavx512vl -mavx512dq -mavx512bw -mfma)
endif()

include(cmake/libtorch.cmake)

if(LOOPFUSE_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                  OUTPUT_STRIP_TRAILING_WHITESPACE OUTPUT_VARIABLE nanobind_ROOT)
  find_package(nanobind CONFIG REQUIRED)
  file(GLOB bindings CONFIGURE_DEPENDS src/bindings/*.cpp)
  if(LOOPFUSE_TESTS)
    set(keep_symbols NOSTRIP)  # for profilers and debuggers
  endif()
  nanobind_add_module(_core NB_DOMAIN loopfuse ${keep_symbols} ${bindings})
  target_link_libraries(_core PRIVATE loopfuse_core)
  install(TARGETS _core LIBRARY DESTINATION loopfuse COMPONENT python)
endif()

if(LOOPFUSE_TESTS)
  target_compile_definitions(loopfuse_core PRIVATE LOOPFUSE_VERIFY_PASSES)
  enable_testing()
  add_subdirectory(tests)
endif()
