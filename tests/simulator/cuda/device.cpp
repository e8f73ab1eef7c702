// Devices, their properties and their contexts.
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <utility>

#include "cuda/state.h"

namespace {

int device_count() {
  const char* setting = getenv("SIMULATOR_GPUS");
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  if (visible && !*visible) return 0;
  return setting ? atoi(setting) : 1;
}

int device_attribute(int which) {
  static const auto& h100 = *new std::map<int, int>{
      {cudaDevAttrComputeCapabilityMajor, 9},
      {cudaDevAttrMultiProcessorCount, PROCESSORS},
      {cudaDevAttrWarpSize, 32},
      {cudaDevAttrMaxThreadsPerBlock, 1024},
      {cudaDevAttrMaxThreadsPerMultiProcessor, 2048},
      {cudaDevAttrMaxRegistersPerBlock, 65536},
      {cudaDevAttrMaxRegistersPerMultiprocessor, 65536},
      {cudaDevAttrMaxSharedMemoryPerBlock, 48 << 10},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, MOST_SHARED_BYTES},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, 228 << 10},
      {cudaDevAttrL2CacheSize, 50 << 20},
      {cudaDevAttrClockRate, 1980000},
      {cudaDevAttrMemoryClockRate, 2619000},
      {cudaDevAttrGlobalMemoryBusWidth, 5120},
  };
  return h100.contains(which) ? h100.at(which) : 0;
}

// Each device has one context, whose handle must not be null.
CUcontext context_of(int device) { return reinterpret_cast<CUcontext>(intptr_t(device) + 1); }

}  // namespace

extern "C" {

int cudaGetLastError() { return std::exchange(last_error, 0); }
int cudaPeekAtLastError() { return last_error; }
int cudaDriverGetVersion(int* version) { return answer(version, CUDA_VERSION); }
int cudaRuntimeGetVersion(int* version) { return answer(version, CUDA_VERSION); }
int cudaGetDeviceCount(int* count) { return answer(count, device_count()); }
int cudaGetDevice(int* device) { return answer(device, current_device); }
int cudaDeviceCanAccessPeer(int* can, int, int) { return answer(can, false); }

int cudaSetDevice(int device) {
  return device < device_count() ? answer(&current_device, device)
                                 : reported(cudaErrorInvalidDevice);
}

int cudaDeviceGetAttribute(int* value, int which, int) {
  return answer(value, device_attribute(which));
}

int cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  cudaDeviceProp card{};
  strcpy(card.name, "Simulated H100");
  card.totalGlobalMem = MEMORY_BYTES;
  card.major = device_attribute(cudaDevAttrComputeCapabilityMajor);
  card.multiProcessorCount = device_attribute(cudaDevAttrMultiProcessorCount);
  card.warpSize = device_attribute(cudaDevAttrWarpSize);
  card.maxThreadsPerBlock = device_attribute(cudaDevAttrMaxThreadsPerBlock);
  card.maxThreadsPerMultiProcessor = device_attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  card.regsPerBlock = device_attribute(cudaDevAttrMaxRegistersPerBlock);
  card.regsPerMultiprocessor = device_attribute(cudaDevAttrMaxRegistersPerMultiprocessor);
  card.sharedMemPerBlock = device_attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  card.sharedMemPerBlockOptin = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  card.sharedMemPerMultiprocessor = device_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  card.l2CacheSize = device_attribute(cudaDevAttrL2CacheSize);
  card.memoryBusWidth = device_attribute(cudaDevAttrGlobalMemoryBusWidth);
  card.maxGridSize[0] = INT32_MAX;
  card.maxGridSize[1] = card.maxGridSize[2] = 65535;
  return answer(properties, card);
}

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return answer(version, CUDA_VERSION); }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return answer(device, ordinal); }
CUresult cuDeviceGetCount(int* count) { return answer(count, device_count()); }
CUresult cuCtxGetDevice(CUdevice* device) { return answer(device, current_device); }
CUresult cuCtxGetCurrent(CUcontext* context) { return answer(context, context_of(current_device)); }
CUresult cuCtxGetLimit(size_t* value, CUlimit) { return answer(value, 0); }
CUresult cuCtxSetLimit(CUlimit, size_t) { return CUDA_SUCCESS; }

CUresult cuCtxSetCurrent(CUcontext context) {
  return answer(&current_device, reinterpret_cast<intptr_t>(context) - 1);
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  return answer(value, device_attribute(which));
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return answer(context, context_of(device));
}

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* is_active) {
  *flags = 0;
  return answer(is_active, true);
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  static thread_local std::string message;
  message = "simulated driver error " + std::to_string(error);
  return answer(text, message.c_str());
}

}  // extern "C"
