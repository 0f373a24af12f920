# Writes OUTPUT, a source file that holds the text of each header in FOLDER.
file(GLOB headers RELATIVE "${FOLDER}" "${FOLDER}/*.h")
set(entries "")
foreach(header IN LISTS headers)
  file(READ "${FOLDER}/${header}" content)
  string(REGEX REPLACE "#pragma once\n|#include \"[^\n]*\n" "" content "${content}")
  string(APPEND entries "  if (name == \"${header}\") return R\"embedded(${content})embedded\";\n")
endforeach()
file(WRITE "${OUTPUT}" "#include \"emit/embedded.h\"
std::string_view loopfuse::kernel_header(std::string_view name) {
${entries}  return {};
}
")
