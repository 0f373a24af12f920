#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "fake.h"
#include "threads.h"

struct CUctx_st {};

struct CUfunc_st {
  void (*kernel)(const void*);
  size_t parameter_bytes;
  int most_shared_bytes = 48 << 10;
};

struct CUmod_st {
  void* library;
  std::map<std::string, CUfunc_st> functions = {};
};

namespace {

// Few processors, so that small tests already outgrow them.
constexpr int kProcessors = 14;
constexpr int kSharedBytes = 99 << 10;
constexpr unsigned kMostThreads = 1024;

CUctx_st primary_context;
CUstream_st lent_stream;
bool is_initialized = false;
thread_local std::vector<CUcontext> contexts;
std::map<std::string, long long> counts;

void* pointer(CUdeviceptr address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

CUresult launch_kernel(const CUfunc_st& function, emulator::Launch launch, CUstream stream) {
  if (launch.blocks == 0 || launch.threads == 0 || launch.threads > kMostThreads ||
      std::cmp_greater(launch.shared_bytes, function.most_shared_bytes)) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  if (fake::has_fault("launch")) {
    return CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES;
  }
  const auto* first = static_cast<const char*>(launch.parameter);
  const std::vector<char> parameter(first, first + function.parameter_bytes);
  return fake::enqueue(stream, [=]() mutable {
    launch.parameter = parameter.data();
    return emulator::run(launch) ? CUDA_SUCCESS : CUDA_ERROR_LAUNCH_FAILED;
  });
}

}  // namespace

void fake::count(const char* name) { ++counts[name]; }

bool fake::has_fault(std::string_view name) {
  const char* fault = std::getenv("FAKE_CUDA_FAULT");
  return fault != nullptr && fault == name;
}

CUresult fake::enqueue(CUstream stream, const std::function<CUresult()>& work) {
  if (contexts.empty()) {
    return CUDA_ERROR_INVALID_CONTEXT;
  }
  if (stream != &lent_stream) {
    return CUDA_ERROR_INVALID_HANDLE;  // nothing would order the work with PyTorch's
  }
  count("submissions");
  return work();
}

extern "C" CUstream fake_stream() { return &lent_stream; }
extern "C" long long fake_count(const char* name) { return counts[name]; }

CUresult cuInit(unsigned Flags) {
  is_initialized = Flags == 0;
  return fake::has_fault("no device") ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult /*error*/, const char** pStr) {
  *pStr = "the fake driver refused";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  if (!is_initialized) {
    return CUDA_ERROR_NOT_INITIALIZED;
  }
  return ordinal == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetAttribute(int* pi, CUdevice_attribute attrib, CUdevice /*dev*/) {
  static const std::map<CUdevice_attribute, int> kAttributes = {
      {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, kProcessors},
      {CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH, 1},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 8},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 8},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, kSharedBytes}};
  *pi = kAttributes.at(attrib);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* pctx, CUdevice /*dev*/) {
  *pctx = &primary_context;
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext ctx) {
  contexts.push_back(ctx);
  return ctx == &primary_context ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuCtxPopCurrent(CUcontext* pctx) {
  *pctx = contexts.at(contexts.size() - 1);
  contexts.pop_back();
  return CUDA_SUCCESS;
}

/// The fake NVRTC's image is the path of a shared library.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  if (contexts.empty()) {
    return CUDA_ERROR_INVALID_CONTEXT;
  }
  *module = new CUmod_st{dlopen(static_cast<const char*>(image), RTLD_NOW | RTLD_LOCAL)};
  return (*module)->library != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
}

CUresult cuModuleGetFunction(CUfunction* hfunc, CUmodule hmod, const char* name) {
  *hfunc = &hmod->functions[name];
  (*hfunc)->kernel = reinterpret_cast<void (*)(const void*)>(dlsym(hmod->library, name));
  const void* own_size = dlsym(hmod->library, (std::string(name) + "_bytes").c_str());
  (*hfunc)->parameter_bytes = *static_cast<const size_t*>(
      own_size != nullptr ? own_size : dlsym(hmod->library, "frame_bytes"));
  return (*hfunc)->kernel != nullptr ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuFuncSetAttribute(CUfunction hfunc, CUfunction_attribute attrib, int value) {
  if (attrib != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES || value > kSharedBytes) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  hfunc->most_shared_bytes = value;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction f, unsigned gridDimX, unsigned gridDimY, unsigned gridDimZ,
                        unsigned blockDimX, unsigned blockDimY, unsigned blockDimZ,
                        unsigned sharedMemBytes, CUstream hStream, void** kernelParams,
                        void** extra) {
  if (gridDimY * gridDimZ * blockDimY * blockDimZ != 1 || extra != nullptr) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  return launch_kernel(*f, {f->kernel, kernelParams[0], gridDimX, blockDimX, sharedMemBytes, false},
                       hStream);
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* numBlocks, CUfunction func,
                                                     int /*blockSize*/, size_t dynamicSMemSize) {
  *numBlocks =
      std::cmp_less_equal(dynamicSMemSize, func->most_shared_bytes) && !fake::has_fault("no room");
  return CUDA_SUCCESS;
}

CUresult cuLaunchCooperativeKernel(CUfunction f, unsigned gridDimX, unsigned gridDimY,
                                   unsigned gridDimZ, unsigned blockDimX, unsigned blockDimY,
                                   unsigned blockDimZ, unsigned sharedMemBytes, CUstream hStream,
                                   void** kernelParams) {
  if (gridDimY * gridDimZ * blockDimY * blockDimZ != 1) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  if (gridDimX > kProcessors || fake::has_fault("no room")) {
    return CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE;
  }
  fake::count("cooperative launches");
  return launch_kernel(*f, {f->kernel, kernelParams[0], gridDimX, blockDimX, sharedMemBytes, true},
                       hStream);
}

CUresult cuMemsetD8Async(CUdeviceptr dstDevice, unsigned char uc, size_t N, CUstream hStream) {
  return fake::enqueue(hStream, [=] {
    std::memset(pointer(dstDevice), uc, N);
    return CUDA_SUCCESS;
  });
}

CUresult cuMemcpyDtoHAsync(void* dstHost, CUdeviceptr srcDevice, size_t ByteCount,
                           CUstream hStream) {
  return fake::enqueue(hStream, [=] {
    std::memcpy(dstHost, pointer(srcDevice), ByteCount);
    return CUDA_SUCCESS;
  });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr dstDevice, CUdeviceptr srcDevice, size_t ByteCount,
                           CUstream hStream) {
  if (dstDevice < srcDevice + ByteCount && srcDevice < dstDevice + ByteCount) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  return cuMemcpyDtoHAsync(pointer(dstDevice), srcDevice, ByteCount, hStream);
}

CUresult cuStreamSynchronize(CUstream hStream) {
  fake::count("waits");
  if (fake::has_fault("user captures")) {
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  }
  return fake::enqueue(hStream, [] { return CUDA_SUCCESS; });
}

CUresult cuStreamIsCapturing(CUstream /*hStream*/, CUstreamCaptureStatus* captureStatus) {
  *captureStatus = fake::has_fault("user captures") ? CU_STREAM_CAPTURE_STATUS_ACTIVE
                                                    : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}
