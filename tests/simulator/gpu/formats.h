// The floating-point formats: from bits to values, and back with correct rounding.
#pragma once

#include <cfenv>

#include "gpu/step.h"

// The values of a type of up to 32 bits, in the lower bits of each lane.
Lanes<float> decode_floats(const Lanes<u32>& bits, Type type);

// Rounds to a type of up to 32 bits, in the current direction. The fp8 types saturate.
Lanes<u32> encode_floats(const Lanes<double>& values, Type type);

// An element of an operand of any float type. It obeys `.ftz`.
Lanes<double> read_floats(const Step& step, int n, Type type, int element = 0);

// The bits of a result of any float type. It obeys `.ftz`, `.sat`, `.satfinite` and `.relu`.
Lanes<u64> result_bits(const Step& step, Lanes<double> values, Type type);

// A GPU's arithmetic gives only this NaN. Adding to its bits, as in rounding, overflows the sign.
constexpr u32 CANONICAL_NAN = 0x7FFFFFFF;

template <class T>
T flush_denormal(T value) {
  return __builtin_fabs(value) < 0x1p-126f ? value * 0 : value;
}

// Makes the CPU round as an instruction says, for as long as it lives.
class RoundingScope {
 public:
  explicit RoundingScope(const Step& step)
      : direction_(step.has("rz")   ? FE_TOWARDZERO
                   : step.has("rm") ? FE_DOWNWARD
                   : step.has("rp") ? FE_UPWARD
                                    : FE_TONEAREST) {
    if (direction_ != FE_TONEAREST) fesetround(direction_);
  }
  ~RoundingScope() {
    if (direction_ != FE_TONEAREST) fesetround(FE_TONEAREST);
  }

 private:
  const int direction_;
};
