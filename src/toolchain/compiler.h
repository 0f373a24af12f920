#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace loopfuse {

/// A C++ compiler, set up to build kernels for this processor.
class Compiler {
 public:
  /// Takes $CXX, the first usual name on the PATH, or Zig. Throws BuildError if there is none.
  Compiler();

  /// The program and its own arguments.
  [[nodiscard]] const std::vector<std::string>& command() const { return command_; }

  /// Whether it is Zig, whose first build takes several seconds.
  [[nodiscard]] bool is_last_resort() const;

  /// Changes whenever the program does.
  [[nodiscard]] std::string identity() const;

  /// Builds a shared library from `source`, working in `folder`, and returns its path.
  [[nodiscard]] std::filesystem::path build(const std::string& source,
                                            const std::filesystem::path& folder) const;

 private:
  std::vector<std::string> command_;
};

/// What every compiler is given, for this processor.
std::vector<std::string> kernel_flags();

/// The program of Zig's toolchain, for machines that have no other compiler. Call it before a
/// build.
void offer_zig(const std::filesystem::path& program);

std::string read_file(const std::filesystem::path& path);

/// The variables that decide which compiler is found.
std::string toolchain_settings();

}  // namespace loopfuse
