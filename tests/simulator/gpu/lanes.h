// Values that have one element for each lane of a warp, and sets of lanes.
#pragma once

#include <array>
#include <bit>

#include "ptx/kernel.h"

constexpr int WARP_SIZE = 32;
constexpr u32 ALL_LANES = ~0u;

template <class T>
struct alignas(32) Lanes : std::array<T, WARP_SIZE> {};

// `value(lane)` for every lane, active or not, in a loop that the compiler can vectorise.
template <class F>
auto tabulate(F value) {
  Lanes<decltype(value(0))> result;
  for (int lane = 0; lane < WARP_SIZE; lane++) result[lane] = value(lane);
  return result;
}

// The lanes whose bits are set in a mask, as a range.
struct LanesIn {
  u32 mask;

  LanesIn begin() const { return *this; }
  LanesIn end() const { return {0}; }
  int operator*() const { return std::countr_zero(mask); }
  void operator++() { mask &= mask - 1; }
  bool operator==(const LanesIn&) const = default;
};

inline u64 low_bits(u64 value, int count) {
  return count >= 64 ? value : value & ((u64(1) << count) - 1);
}
