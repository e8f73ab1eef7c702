// Loading and launching kernels, with the checks that the driver makes.
#include <cstring>
#include <fstream>
#include <iterator>

#include "cuda/clock.h"
#include "cuda/streams.h"
#include "gpu/tensor_map.h"
#include "ptx/decoder.h"
#include "ptx/tokens.h"

namespace {

constexpr int MOST_PARAMETER_BYTES = 32764;

// A module's handle is its PTX, and a function's is its `Kernel`.
std::string* ptx_of(CUmodule module) { return reinterpret_cast<std::string*>(module); }
Kernel& kernel_of(CUfunction function) { return *reinterpret_cast<Kernel*>(function); }

bool is_valid(const Launch& launch) {
  const Kernel& kernel = *launch.kernel;
  auto [x, y, z] = launch.grid;
  return launch.blocks() && x <= INT32_MAX && y <= 65535 && z <= 65535 &&
         launch.shared_bytes <= kernel.shared_limit &&
         kernel.parameter_bytes <= MOST_PARAMETER_BYTES &&
         (!kernel.required_threads || launch.threads == kernel.required_threads);
}

bool has_clusters(const CUlaunchConfig& config) {
  return std::any_of(config.attrs, config.attrs + config.numAttrs, [](auto& attribute) {
    return attribute.id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION &&
           attribute.value.clusterDim.x > 1;
  });
}

}  // namespace

extern "C" {

// PyTorch's own kernels are machine code, which cannot run here.
int __cudaGetKernel(void** kernel, void* function) { return answer(kernel, function); }
int __cudaPushCallConfiguration() { return cudaSuccess; }
int __cudaPopCallConfiguration() { return cudaSuccess; }
int __cudaLaunchKernel() { return reported(cudaErrorNoKernelImageForDevice); }
int cudaLaunchKernel() { return reported(cudaErrorNoKernelImageForDevice); }

CUresult cuModuleLoadData(CUmodule* module, const void* cubin) {
  return answer(module, reinterpret_cast<CUmodule>(new std::string(ptx_in_cubin(cubin))));
}

CUresult cuModuleLoad(CUmodule* module, const char* path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) return CUDA_ERROR_FILE_NOT_FOUND;
  return cuModuleLoadData(module, std::string(std::istreambuf_iterator<char>(file), {}).data());
}

// Its kernels stay, as the clock knows them by their addresses.
CUresult cuModuleUnload(CUmodule module) {
  delete ptx_of(module);
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  Kernel* kernel = decode_kernel(*ptx_of(module), name);
  return kernel->code.empty() ? CUDA_ERROR_NOT_FOUND
                              : answer(function, reinterpret_cast<CUfunction>(kernel));
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  return answer(value, which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0);
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) {
  if (which != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_ERROR_NOT_SUPPORTED;
  return answer(&kernel_of(function).shared_limit, std::min(value, MOST_SHARED_BYTES));
}

CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }
CUresult cuOccupancyMaxActiveClusters(int*, CUfunction, const CUlaunchConfig*) {
  return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments,
                          void**) {
  const Kernel& kernel = kernel_of(function);
  Launch launch{.kernel = &kernel,
                .parameters = std::vector<u8>(kernel.parameter_bytes),
                .grid = {config->gridDimX, config->gridDimY, config->gridDimZ},
                .threads = int(config->blockDimX),
                .shared_bytes = config->sharedMemBytes};
  if (!is_valid(launch)) return CUDA_ERROR_INVALID_VALUE;
  if (has_clusters(*config)) return CUDA_ERROR_NOT_SUPPORTED;
  for (auto& parameter : kernel.parameters) {
    memcpy(&launch.parameters[parameter.offset], *arguments++, parameter.size);
  }
  return CUresult(enqueue(config->hStream, [launch] {
    run_on_clock(launch);
    return cudaSuccess;
  }));
}

CUresult cuLaunchKernel(CUfunction function, u32 x, u32 y, u32 z, u32 threads, u32, u32,
                        u32 shared_bytes, CUstream stream, void** arguments, void**) {
  CUlaunchConfig config{x, y, z, threads, 1, 1, shared_bytes, stream};
  return cuLaunchKernelEx(&config, function, arguments, nullptr);
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* result, CUtensorMapDataType type, cuuint32_t rank,
                                void* address, const cuuint64_t* sizes, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* steps,
                                CUtensorMapInterleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill fill) {
  static const u8 bytes_by_type[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4};
  TensorMap map{.address = reinterpret_cast<u64>(address),
                .rank = u8(rank),
                .element_bytes = bytes_by_type[type],
                .swizzle_bytes = u8(16 << swizzle),
                .fills_with_nan = fill != CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE};
  u32 row_bytes = box[0] * map.element_bytes;
  bool valid = rank >= 1 && rank <= 5 && map.address % 16 == 0 &&
               reinterpret_cast<u64>(result) % 64 == 0 && row_bytes % 16 == 0 &&
               (!swizzle || row_bytes <= map.swizzle_bytes);
  for (u32 axis = 0; valid && axis < rank; axis++) {
    u64 stride = axis ? strides[axis - 1] : 0;
    valid = sizes[axis] && sizes[axis] <= UINT32_MAX && box[axis] && box[axis] <= 256 &&
            stride % 16 == 0 && stride < u64(1) << 40 && steps[axis] == 1;
    map.sizes[axis] = sizes[axis];
    map.box[axis] = box[axis];
    map.strides[axis] = stride;
  }
  return valid ? answer(reinterpret_cast<TensorMap*>(result), map) : CUDA_ERROR_INVALID_VALUE;
}

}  // extern "C"
