// Device memory and pinned memory, both of which are the host's.
#pragma once

#include <cstdint>

// What fills memory that nothing has written. It is NaN in every float type.
constexpr uint8_t POISON = 0xFF;

struct Range {
  uint64_t start = 0, end = 0;

  bool holds(uint64_t address, uint64_t size) const {
    return address >= start && address <= end && size <= end - address;
  }
};

struct Allocation {
  static constexpr int PINNED = -1;

  Range range;
  int device = PINNED;
};

// Its range is empty if the address is in no allocation.
Allocation allocation_at(uint64_t address);
