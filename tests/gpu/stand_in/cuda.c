// A libcuda that accepts every call and runs nothing. It shows each launch and each graph node to `on_kernel`.
#include "cuda.h"

#include <stdint.h>

int shared_limit;
int graph_launches;
void (*on_kernel)(CUfunction function, int is_node, int programs, int threads, int shared, void** parameters);

static uintptr_t handles;

#define ACCEPT(name, ...) \
  CUresult name(__VA_ARGS__) { return CUDA_SUCCESS; }
#define ANSWER(value, name, type, ...)         \
  CUresult name(type* result, ##__VA_ARGS__) { \
    *result = (type)(value);                   \
    return CUDA_SUCCESS;                       \
  }

ACCEPT(cuCtxSetCurrent, CUcontext context)
ACCEPT(cuCtxSetLimit, CUlimit limit, size_t value)
ACCEPT(cuFuncSetAttribute, CUfunction function, CUfunction_attribute attribute, int value)
ACCEPT(cuFuncSetCacheConfig, CUfunction function, CUfunc_cache config)
ACCEPT(cuGraphDestroy, CUgraph graph)
ACCEPT(cuGraphExecDestroy, CUgraphExec graph)
ACCEPT(cuModuleUnload, CUmodule module)

ANSWER(1, cuCtxGetCurrent, CUcontext)
ANSWER(0, cuCtxGetDevice, CUdevice)
ANSWER(0, cuCtxGetLimit, size_t, CUlimit limit)
ANSWER(0, cuDeviceGet, CUdevice, int ordinal)
ANSWER(1, cuDevicePrimaryCtxRetain, CUcontext, CUdevice device)
ANSWER(13000, cuDriverGetVersion, int)
ANSWER(++handles, cuGraphCreate, CUgraph, unsigned flags)
ANSWER(++handles, cuGraphInstantiateWithFlags, CUgraphExec, CUgraph graph, unsigned long long flags)
ANSWER(++handles, cuModuleGetFunction, CUfunction, CUmodule module, const char* name)
ANSWER(++handles, cuModuleLoadData, CUmodule, const void* image)
ANSWER(attribute == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ? shared_limit : 32, cuDeviceGetAttribute,
       int, CUdevice_attribute attribute, CUdevice device)
ANSWER(attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0, cuFuncGetAttribute, int,
       CUfunction_attribute attribute, CUfunction function)

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = "an error of the stand-in";
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  *status = CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

// Every address passes for one on the device.
CUresult cuPointerGetAttribute(void* result, CUpointer_attribute attribute, CUdeviceptr pointer) {
  if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) *(CUdeviceptr*)result = pointer;
  if (attribute == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) *(int*)result = CU_MEMORYTYPE_DEVICE;
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** results, CUdeviceptr pointer) {
  for (unsigned i = 0; i < count; ++i) cuPointerGetAttribute(results[i], attributes[i], pointer);
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters, void** extra) {
  on_kernel(function, 0, config->gridDimX, config->blockDimX, config->sharedMemBytes, parameters);
  return CUDA_SUCCESS;
}

// Refuses a graph that is not one chain, in which kernels could overlap.
CUresult cuGraphAddKernelNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* after, size_t count,
                              const CUDA_KERNEL_NODE_PARAMS* kernel) {
  int is_first = handles == (uintptr_t)graph;
  if (is_first ? count != 0 : count != 1 || (uintptr_t)after[0] != handles) return CUDA_ERROR_INVALID_VALUE;
  if (kernel->gridDimY * kernel->gridDimZ * kernel->blockDimY * kernel->blockDimZ != 1) return CUDA_ERROR_INVALID_VALUE;
  if (kernel->extra || kernel->kern || kernel->ctx) return CUDA_ERROR_INVALID_VALUE;
  *node = (CUgraphNode)++handles;
  on_kernel(kernel->func, 1, kernel->gridDimX, kernel->blockDimX, kernel->sharedMemBytes, kernel->kernelParams);
  return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) {
  ++graph_launches;
  return CUDA_SUCCESS;
}
