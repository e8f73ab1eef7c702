#include "cuda/memory.h"

#include <sys/mman.h>

#include <cstring>
#include <map>

#include "cuda/streams.h"

namespace {

// Larger allocations are not filled, so that pages which nothing touches cost nothing.
constexpr size_t MOST_POISONED_BYTES = 32 << 20;
// So that an access just past the end of one allocation is not inside the next.
constexpr size_t GAP_BYTES = 4096;

auto& allocations = *new std::map<uint64_t, Allocation>;
size_t allocated_bytes;

int allocate(void** pointer, size_t size, int device) {
  if (int error = check_capture_mode()) return error;
  std::lock_guard lock(api_mutex);
  if (allocated_bytes + size > MEMORY_BYTES) return reported(cudaErrorMemoryAllocation);
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* memory = mmap(nullptr, size + GAP_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (memory == MAP_FAILED) return reported(cudaErrorMemoryAllocation);
  if (size <= MOST_POISONED_BYTES) memset(memory, POISON, size);
  auto start = reinterpret_cast<uint64_t>(memory);
  allocations[start] = {{start, start + size}, device};
  allocated_bytes += size;
  return answer(pointer, memory);
}

int release(void* pointer) {
  if (!pointer) return cudaSuccess;
  if (int error = check_capture_mode()) return error;
  std::lock_guard lock(api_mutex);
  if (auto entry = allocations.extract(reinterpret_cast<uint64_t>(pointer))) {
    size_t size = entry.mapped().range.end - entry.key();
    munmap(pointer, size + GAP_BYTES);
    allocated_bytes -= size;
  }
  return cudaSuccess;
}

cudaPointerAttributes attributes_of(uint64_t address) {
  Allocation allocation = allocation_at(address);
  if (!allocation.range.start) return {};
  bool is_pinned = allocation.device == Allocation::PINNED;
  return {.type = is_pinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice,
          .device = is_pinned ? 0 : allocation.device,
          .devicePointer = reinterpret_cast<void*>(address)};
}

}  // namespace

Allocation allocation_at(uint64_t address) {
  std::lock_guard lock(api_mutex);
  auto after = allocations.upper_bound(address);
  if (after == allocations.begin()) return {};
  Allocation& allocation = std::prev(after)->second;
  return allocation.range.holds(address, 1) ? allocation : Allocation{};
}

extern "C" {

int cudaMalloc(void** pointer, size_t size) { return allocate(pointer, size, current_device); }
int cudaFree(void* pointer) { return release(pointer); }
int cudaFreeHost(void* pointer) { return release(pointer); }

int cudaHostAlloc(void** pointer, size_t size, unsigned) {
  return allocate(pointer, size, Allocation::PINNED);
}

int cudaMemGetInfo(size_t* free, size_t* total) {
  std::lock_guard lock(api_mutex);
  *total = MEMORY_BYTES;
  return answer(free, MEMORY_BYTES - allocated_bytes);
}

int cudaMemcpyAsync(void* to, void* from, size_t size, int, Stream stream) {
  return enqueue(stream, [=] {
    memmove(to, from, size);
    return cudaSuccess;
  });
}

int cudaMemsetAsync(void* to, int value, size_t size, Stream stream) {
  return enqueue(stream, [=] {
    memset(to, value, size);
    return cudaSuccess;
  });
}

int cudaPointerGetAttributes(cudaPointerAttributes* attributes, uint64_t address) {
  return answer(attributes, attributes_of(address));
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* which, void** results,
                                CUdeviceptr address) {
  cudaPointerAttributes attributes = attributes_of(address);
  for (unsigned n = 0; n < count; n++) {
    if (which[n] == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) {
      *static_cast<void**>(results[n]) = attributes.devicePointer;
    } else if (which[n] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) {
      *static_cast<int*>(results[n]) = attributes.type;
    } else if (which[n] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) {
      *static_cast<int*>(results[n]) = attributes.device;
    } else {
      return CUDA_ERROR_NOT_SUPPORTED;
    }
  }
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* result, CUpointer_attribute which, CUdeviceptr address) {
  if (!allocation_at(address).range.start) return CUDA_ERROR_INVALID_VALUE;
  return cuPointerGetAttributes(1, &which, &result, address);
}

}  // extern "C"
