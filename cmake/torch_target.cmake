# Defines loopfuse::torch. The adapter is compiled in the user's build, against their libtorch, and
# only if something links it.
function(loopfuse_add_torch_target include_folder source_folder)
  add_library(loopfuse_torch STATIC EXCLUDE_FROM_ALL "${source_folder}/libtorch/adapter.cpp")
  add_library(loopfuse::torch ALIAS loopfuse_torch)
  set_target_properties(loopfuse_torch PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_compile_features(loopfuse_torch PUBLIC cxx_std_20)
  target_include_directories(loopfuse_torch PUBLIC "${include_folder}" PRIVATE "${source_folder}")
  target_link_libraries(loopfuse_torch PUBLIC torch PRIVATE loopfuse::core)
endfunction()
