# What libtorch programs use: the target loopfuse::torch in a parent project, and the install
# component `libtorch` for find_package.

add_library(loopfuse::core ALIAS loopfuse_core)

if(NOT PROJECT_IS_TOP_LEVEL)
  if(NOT TARGET torch)
    find_package(Torch 2.10 REQUIRED)
  endif()
  include("${CMAKE_CURRENT_LIST_DIR}/torch_target.cmake")
  loopfuse_add_torch_target("${PROJECT_SOURCE_DIR}/include" "${PROJECT_SOURCE_DIR}/src")
  return()
endif()

# A wheel holds the same tree as a prefix does, inside the Python package.
set(root "")
if(LOOPFUSE_PYTHON)
  set(root "loopfuse/cpp/")
endif()
set(include_folder "${root}include")
set(source_folder "${root}share/loopfuse")
set(package_folder "${root}lib/cmake/loopfuse")

set_target_properties(loopfuse_core PROPERTIES EXPORT_NAME core)
install(TARGETS loopfuse_core EXPORT loopfuseTargets
        ARCHIVE DESTINATION "${root}lib" COMPONENT libtorch)
install(EXPORT loopfuseTargets NAMESPACE loopfuse:: DESTINATION "${package_folder}"
        COMPONENT libtorch)
install(DIRECTORY include/ DESTINATION "${include_folder}" COMPONENT libtorch)
install(DIRECTORY src/libtorch DESTINATION "${source_folder}" COMPONENT libtorch)
# All that the adapter sees of the core.
foreach(header api/executable.h api/fingerprint.h api/first_run.h api/torch_gpu.h cpu/backend.h
        ir/error.h ir/table.h ir/text.h ir/type.h kernels/abi.h lower/recording.h runtime/resources.h
        schedule/launch_costs.h
        toolchain/cache.h)
  cmake_path(GET header PARENT_PATH folder)
  install(FILES "src/${header}" DESTINATION "${source_folder}/${folder}" COMPONENT libtorch)
endforeach()

include(CMakePackageConfigHelpers)
set(generated "${PROJECT_BINARY_DIR}/package/loopfuseConfig")
configure_package_config_file(cmake/loopfuseConfig.cmake.in "${generated}.cmake"
  INSTALL_DESTINATION "${package_folder}" PATH_VARS include_folder source_folder)
write_basic_package_version_file("${generated}Version.cmake" COMPATIBILITY SameMinorVersion)
install(FILES "${generated}.cmake" "${generated}Version.cmake" cmake/torch_target.cmake
        DESTINATION "${package_folder}" COMPONENT libtorch)
