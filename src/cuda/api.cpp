#include "cuda/api.h"

#include <dlfcn.h>

#include "ir/error.h"
#include "ir/text.h"

namespace loopfuse::cuda {

void check_cublas(Status status, const char* action) {
  if (status != 0) {
    throw BuildError(text("cuBLAS could not {} (status {})", action, status));
  }
}

Library::Library(const std::string& path) : handle_(dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) {
  if (handle_ == nullptr) {
    throw BuildError(
        text("a CUDA library did not load: {}. Check NVIDIA's driver and PyTorch's CUDA build.",
             dlerror()));
  }
}

std::filesystem::path Library::file_of(const char* name) const {
  Dl_info info{};
  dladdr(address_of(name), &info);
  return info.dli_fname;
}

void* Library::address_of(const char* name) const {
  void* address = dlsym(handle_, name);
  if (address == nullptr) {
    throw BuildError(text("a CUDA library lacks {}. Use CUDA 12 or later.", name));
  }
  return address;
}

}  // namespace loopfuse::cuda
