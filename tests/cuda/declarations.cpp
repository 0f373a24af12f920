// Compiles only if src/cuda/api.h agrees with NVIDIA's headers.

#include <cublas_v2.h>
#include <cuda.h>
#include <nvrtc.h>

#include "cuda/api.h"

namespace {

using namespace loopfuse::cuda;

/// A type as api.h spells it: an enumeration is an int, and an opaque pointer is a Handle.
template <class T>
struct Plain {
  using Type =
      std::conditional_t<std::is_enum_v<T>, int, std::conditional_t<std::is_class_v<T>, void, T>>;
};

template <class T>
struct Plain<T*> {
  using Type = typename Plain<T>::Type*;
};

template <class Result, class... Arguments>
struct Plain<Result(Arguments...)> {
  using Type = typename Plain<Result>::Type(typename Plain<Arguments>::Type...);
};

// `name` is as NVIDIA documents it. Their macros turn it into the versioned symbol on both sides.
#define AGREES(Api, name) \
  static_assert(std::is_same_v<decltype(Api::name), Plain<decltype(&::name)>::Type>)

AGREES(DriverApi, cuInit);
AGREES(DriverApi, cuGetErrorString);
AGREES(DriverApi, cuDeviceGet);
AGREES(DriverApi, cuDeviceGetAttribute);
AGREES(DriverApi, cuDevicePrimaryCtxRetain);
AGREES(DriverApi, cuCtxPushCurrent);
AGREES(DriverApi, cuCtxPopCurrent);
AGREES(DriverApi, cuModuleLoadData);
AGREES(DriverApi, cuModuleGetFunction);
AGREES(DriverApi, cuFuncSetAttribute);
AGREES(DriverApi, cuLaunchKernel);
AGREES(DriverApi, cuLaunchCooperativeKernel);
AGREES(DriverApi, cuOccupancyMaxActiveBlocksPerMultiprocessor);
AGREES(DriverApi, cuMemsetD8Async);
AGREES(DriverApi, cuMemcpyDtoDAsync);
AGREES(DriverApi, cuMemcpyDtoHAsync);
AGREES(DriverApi, cuStreamSynchronize);
AGREES(DriverApi, cuStreamIsCapturing);
AGREES(NvrtcApi, nvrtcVersion);
AGREES(NvrtcApi, nvrtcGetErrorString);
AGREES(NvrtcApi, nvrtcCreateProgram);
AGREES(NvrtcApi, nvrtcCompileProgram);
AGREES(NvrtcApi, nvrtcGetProgramLogSize);
AGREES(NvrtcApi, nvrtcGetProgramLog);
AGREES(NvrtcApi, nvrtcGetCUBINSize);
AGREES(NvrtcApi, nvrtcGetCUBIN);
AGREES(NvrtcApi, nvrtcGetNumSupportedArchs);
AGREES(NvrtcApi, nvrtcGetSupportedArchs);
AGREES(NvrtcApi, nvrtcGetPTXSize);
AGREES(NvrtcApi, nvrtcGetPTX);
AGREES(NvrtcApi, nvrtcDestroyProgram);
AGREES(CublasApi, cublasSgemm);
AGREES(CublasApi, cublasDgemm);
AGREES(CublasApi, cublasSgemmStridedBatched);
AGREES(CublasApi, cublasDgemmStridedBatched);

// No function may be left out above.
static_assert(sizeof(DriverApi) + sizeof(NvrtcApi) + sizeof(CublasApi) ==
              3 * sizeof(Library) + 35 * sizeof(void*));

static_assert(CUDA_SUCCESS == 0 && NVRTC_SUCCESS == 0 && CUBLAS_STATUS_SUCCESS == 0);
static_assert(kProcessorCount == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
static_assert(kCapabilityMajor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
static_assert(kCapabilityMinor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
static_assert(kHasCooperativeLaunch == CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH);
static_assert(kMostSharedBytesPerBlock == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
static_assert(kMostDynamicSharedBytes == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
static_assert(kNotCapturing == CU_STREAM_CAPTURE_STATUS_NONE);
static_assert(kAsItIs == CUBLAS_OP_N && kTransposed == CUBLAS_OP_T);

}  // namespace
