// The simulator's own use of the 128 bytes of a `CUtensorMap`, which describes a tensor to copy.
#pragma once

#include "ptx/kernel.h"

// Axis 0 is the innermost.
struct TensorMap {
  u64 address;
  u64 unused;      // Triton clears a bit of this word
  u64 strides[5];  // in bytes
  u32 sizes[5];
  u16 box[5];
  u8 rank, element_bytes;
  u8 swizzle_bytes;
  bool fills_with_nan;
};
static_assert(sizeof(TensorMap) <= 128);
