// What the parts of the CUDA API share: a lock, and each thread's device and last error.
//
// The API's functions are declared here with plain types, in place of CUDA's own, wherever only
// the size of an argument matters.
#pragma once

#include <cuda.h>
#include <driver_types.h>

#include <mutex>

// Like all of the API's state it is never destroyed, as PyTorch still calls while a process exits.
inline auto& api_mutex = *new std::recursive_mutex;
inline thread_local int current_device, last_error;

// Returns the status, and keeps an error for `cudaGetLastError`.
inline int reported(int status) { return status ? last_error = status : 0; }

// Gives the caller a result, and succeeds.
template <class T, class Value>
CUresult answer(T* result, Value value) {
  *result = value;
  return CUDA_SUCCESS;
}

constexpr size_t MEMORY_BYTES = size_t(80) << 30;
constexpr int MOST_SHARED_BYTES = 227 << 10, PROCESSORS = 132;
