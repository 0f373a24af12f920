#pragma once

#include <cstddef>
#include <filesystem>
#include <string>
#include <type_traits>

// The few functions of NVIDIA's libraries that loopfuse calls. They are found at run time, so
// building needs no CUDA toolkit. tests/cuda/declarations.cpp checks them against NVIDIA's headers.
namespace loopfuse::cuda {

using Status = int;  // zero is success in all three libraries
using Handle = void*;
using Address = unsigned long long;

inline constexpr int kProcessorCount = 16;
inline constexpr int kCapabilityMajor = 75;
inline constexpr int kCapabilityMinor = 76;
inline constexpr int kHasCooperativeLaunch = 95;
inline constexpr int kMostSharedBytesPerBlock = 97;
inline constexpr int kMostDynamicSharedBytes = 8;
inline constexpr int kNotCapturing = 0;
inline constexpr int kAsItIs = 0;
inline constexpr int kTransposed = 1;

/// Throws BuildError unless cuBLAS succeeded.
void check_cublas(Status status, const char* action);

/// A shared library, which stays loaded. Throws BuildError if it or a function is missing.
class Library {
 public:
  explicit Library(const std::string& path);

  /// The file that defines a function: this library, or one that it links.
  [[nodiscard]] std::filesystem::path file_of(const char* name) const;

  template <class Function>
  Function* find(const char* name) const {
    return reinterpret_cast<Function*>(address_of(name));
  }

 private:
  [[nodiscard]] void* address_of(const char* name) const;

  void* handle_;
};

// Each member has the name of its symbol, with the version that NVIDIA's headers select.
// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are a name and a type
#define LF_IMPORT(name, ...) std::add_pointer_t<__VA_ARGS__> name = library.find<__VA_ARGS__>(#name)
// NOLINTEND(bugprone-macro-parentheses)

struct DriverApi {
  Library library;
  LF_IMPORT(cuInit, Status(unsigned flags));
  LF_IMPORT(cuGetErrorString, Status(Status, const char** message));
  LF_IMPORT(cuDeviceGet, Status(int* device, int ordinal));
  LF_IMPORT(cuDeviceGetAttribute, Status(int* value, int attribute, int device));
  LF_IMPORT(cuDevicePrimaryCtxRetain, Status(Handle* context, int device));
  LF_IMPORT(cuCtxPushCurrent_v2, Status(Handle context));
  LF_IMPORT(cuCtxPopCurrent_v2, Status(Handle* context));
  LF_IMPORT(cuModuleLoadData, Status(Handle* module, const void* image));
  LF_IMPORT(cuModuleGetFunction, Status(Handle* function, Handle module, const char* name));
  LF_IMPORT(cuFuncSetAttribute, Status(Handle function, int attribute, int value));
  LF_IMPORT(cuLaunchKernel,
            Status(Handle function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                   unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                   Handle stream, void** parameters, void** extra));
  LF_IMPORT(cuLaunchCooperativeKernel,
            Status(Handle function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                   unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                   Handle stream, void** parameters));
  LF_IMPORT(cuOccupancyMaxActiveBlocksPerMultiprocessor,
            Status(int* blocks, Handle function, int threads, size_t shared_bytes));
  LF_IMPORT(cuMemsetD8Async, Status(Address to, unsigned char byte, size_t bytes, Handle stream));
  LF_IMPORT(cuMemcpyDtoDAsync_v2, Status(Address to, Address from, size_t bytes, Handle stream));
  LF_IMPORT(cuMemcpyDtoHAsync_v2, Status(void* to, Address from, size_t bytes, Handle stream));
  LF_IMPORT(cuStreamSynchronize, Status(Handle stream));
  LF_IMPORT(cuStreamIsCapturing, Status(Handle stream, int* state));
};

struct NvrtcApi {
  Library library;
  LF_IMPORT(nvrtcVersion, Status(int* major, int* minor));
  LF_IMPORT(nvrtcGetNumSupportedArchs, Status(int* count));
  LF_IMPORT(nvrtcGetSupportedArchs, Status(int* architectures));
  LF_IMPORT(nvrtcGetErrorString, const char*(Status));
  LF_IMPORT(nvrtcCreateProgram,
            Status(Handle* program, const char* source, const char* name, int header_count,
                   const char* const* headers, const char* const* header_names));
  LF_IMPORT(nvrtcCompileProgram, Status(Handle program, int count, const char* const* options));
  LF_IMPORT(nvrtcGetProgramLogSize, Status(Handle program, size_t* bytes));
  LF_IMPORT(nvrtcGetProgramLog, Status(Handle program, char* log));
  LF_IMPORT(nvrtcGetCUBINSize, Status(Handle program, size_t* bytes));
  LF_IMPORT(nvrtcGetCUBIN, Status(Handle program, char* cubin));
  LF_IMPORT(nvrtcGetPTXSize, Status(Handle program, size_t* bytes));
  LF_IMPORT(nvrtcGetPTX, Status(Handle program, char* ptx));
  LF_IMPORT(nvrtcDestroyProgram, Status(Handle* program));
};

template <class T>
using SingleGemm = Status(Handle, int a_operation, int b_operation, int m, int n, int k,
                          const T* alpha, const T* a, int a_leading, const T* b, int b_leading,
                          const T* beta, T* c, int c_leading);

template <class T>
using BatchedGemm = Status(Handle, int a_operation, int b_operation, int m, int n, int k,
                           const T* alpha, const T* a, int a_leading, long long a_stride,
                           const T* b, int b_leading, long long b_stride, const T* beta, T* c,
                           int c_leading, long long c_stride, int batch);

struct CublasApi {
  Library library;
  LF_IMPORT(cublasSgemm_v2, SingleGemm<float>);
  LF_IMPORT(cublasDgemm_v2, SingleGemm<double>);
  LF_IMPORT(cublasSgemmStridedBatched, BatchedGemm<float>);
  LF_IMPORT(cublasDgemmStridedBatched, BatchedGemm<double>);
};

#undef LF_IMPORT

}  // namespace loopfuse::cuda
