#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace loopfuse {

/// The system's C++ compiler, set up to build kernels for this processor.
class Compiler {
 public:
  /// Takes $CXX, or the first usual name on the PATH. Throws BuildError if there is none.
  Compiler();

  /// Changes whenever the same source could give a different library.
  [[nodiscard]] std::string identity() const;

  /// Builds a shared library from `source`, working in `folder`, and returns its path.
  [[nodiscard]] std::filesystem::path build(const std::string& source,
                                            const std::filesystem::path& folder) const;

 private:
  std::vector<std::string> command_;
};

std::string read_file(const std::filesystem::path& path);

/// The variables that decide which compiler is found.
std::string toolchain_settings();

}  // namespace loopfuse
