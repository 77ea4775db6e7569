// A stand-in for libcuda.so.1, with what Triton's launcher calls. It runs nothing, and records each launch.
#include <cuda.h>
#include <stdint.h>
#include <string.h>

// Python sets `count`, and reads the rest. Struct `Launch` in stub_launches.py has the same layout.
struct {
  uint64_t count, launches, grid[3], threads, shared_bytes, stream, arguments[128];
} last_launch;

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments, void** extra) {
  last_launch.launches++;
  last_launch.grid[0] = config->gridDimX;
  last_launch.grid[1] = config->gridDimY;
  last_launch.grid[2] = config->gridDimZ;
  last_launch.threads = config->blockDimX * config->blockDimY * config->blockDimZ;
  last_launch.shared_bytes = config->sharedMemBytes;
  last_launch.stream = (uintptr_t)config->hStream;
  // Only the PTX knows each argument's width, so Python drops the bytes past it.
  for (uint64_t i = 0; i < last_launch.count; i++) memcpy(&last_launch.arguments[i], arguments[i], 8);
  return CUDA_SUCCESS;
}

// Defines a function that stores one answer and succeeds.
#define ANSWER(signature, assignment) \
  CUresult signature {                \
    assignment;                       \
    return CUDA_SUCCESS;              \
  }

enum { kSharedBytes = 227 * 1024, kMostThreads = 1024 };  // an H100's

// Shared memory is the only attribute of the device that a launch depends on.
ANSWER(cuDeviceGetAttribute(int* value, CUdevice_attribute name, CUdevice device), *value = kSharedBytes)
ANSWER(cuFuncGetAttribute(int* value, CUfunction_attribute name, CUfunction function),
       *value = name == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? kMostThreads : 0)
ANSWER(cuPointerGetAttribute(void* value, CUpointer_attribute name, CUdeviceptr pointer),
       *(CUdeviceptr*)value = pointer)
ANSWER(cuCtxGetCurrent(CUcontext* context), *context = (CUcontext)1)
ANSWER(cuCtxGetDevice(CUdevice* device), *device = 0)
ANSWER(cuCtxGetLimit(size_t* value, CUlimit name), *value = 0)
ANSWER(cuDeviceGet(CUdevice* device, int index), *device = index)
ANSWER(cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device), *context = (CUcontext)1)
ANSWER(cuDriverGetVersion(int* version), *version = CUDA_VERSION)
ANSWER(cuGetErrorString(CUresult error, const char** text), *text = "an error in the stub")
ANSWER(cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name), *function = (CUfunction)1)
ANSWER(cuModuleLoadData(CUmodule* module, const void* image), *module = (CUmodule)1)
ANSWER(cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status), *status = 0)

CUresult cuCtxSetCurrent(CUcontext context) { return CUDA_SUCCESS; }
CUresult cuCtxSetLimit(CUlimit name, size_t value) { return CUDA_SUCCESS; }
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute name, int value) { return CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config) { return CUDA_SUCCESS; }
CUresult cuInit(unsigned flags) { return CUDA_SUCCESS; }
CUresult cuModuleUnload(CUmodule module) { return CUDA_SUCCESS; }
CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* names, void** values, CUdeviceptr pointer) {
  return CUDA_SUCCESS;
}
