// One instruction as one warp executes it, with typed access to its operands.
#pragma once

#include <immintrin.h>

#include <type_traits>

#include "gpu/block.h"

// The lanes in which a predicate holds. Only its lowest bit has a meaning.
inline u32 lanes_where(const Lanes<u32>& predicate) {
  u32 mask = 0;
  for (int lane = 0; lane < WARP_SIZE; lane += 8) {
    __m256i eight = _mm256_load_si256(reinterpret_cast<const __m256i*>(&predicate[lane]));
    mask |= u32(_mm256_movemask_ps(_mm256_castsi256_ps(_mm256_slli_epi32(eight, 31)))) << lane;
  }
  return mask;
}

// Operands are numbered as PTX writes them, so 0 is usually the result. `part` chooses among the
// registers of a list. The bits of a register above the instruction's type have no meaning.
class Step {
 public:
  Block& block;
  Warp& warp;
  const Instruction& instruction;
  const u32 active;  // the lanes that execute it

  bool has(Modifier modifier) const { return instruction.has(modifier); }
  Type type(int n = 0) const { return instruction.types[n]; }
  int operands() const { return instruction.operands.size(); }
  int parts(int n) const { return instruction.operands[n].slots.size(); }
  LanesIn lanes() const { return {active}; }

  [[noreturn]] static void unsupported() { fault("this instruction is not simulated"); }

  // The lower 32 bits. The upper ones of a wide operand are in the slot after.
  Lanes<u32>& slot(int n, int part = 0) const {
    return warp.slots[instruction.operands[n].slots[part]];
  }

  template <class T>
  Lanes<T> read(int n, int part = 0) const {
    const Lanes<u32>* halves = &slot(n, part);
    return tabulate([&](int lane) {
      if constexpr (sizeof(T) == 8) {
        return std::bit_cast<T>(u64(halves[1][lane]) << 32 | halves[0][lane]);
      } else if constexpr (sizeof(T) == 4) {
        return std::bit_cast<T>(halves[0][lane]);
      } else {
        return T(halves[0][lane]);
      }
    });
  }

  // An operand that is the same in all active lanes.
  template <class T = u32>
  T uniform(int n, int part = 0) const {
    const Lanes<u32>* halves = &slot(n, part);
    int lane = *lanes();
    return sizeof(T) == 8 ? u64(halves[1][lane]) << 32 | halves[0][lane] : halves[0][lane];
  }

  u32 predicate(int n) const {
    return lanes_where(slot(n)) ^ (instruction.operands[n].negated ? ALL_LANES : 0);
  }

  Lanes<u64> addresses(int n) const {
    const Operand& operand = instruction.operands[n];
    if (!operand.wide)
      return tabulate(
          [&, base = slot(n)](int lane) -> u64 { return u32(base[lane] + operand.offset); });
    return tabulate(
        [&, base = read<u64>(n)](int lane) -> u64 { return base[lane] + operand.offset; });
  }

  // Writes the active lanes. An integer is extended to the width of its register.
  template <class T>
  void write(int n, const Lanes<T>& values, int part = 0) const {
    using Bits = std::conditional_t<sizeof(T) == 8, u64, u32>;
    auto bits = [&](int lane) -> u64 {
      if constexpr (std::is_floating_point_v<T>) {
        return std::bit_cast<Bits>(values[lane]);
      } else {
        return values[lane];
      }
    };
    Lanes<u32>* halves = &slot(n, part);
    assign(halves[0], tabulate([&](int lane) -> u32 { return bits(lane); }));
    if (instruction.operands[n].wide) {
      assign(halves[1], tabulate([&](int lane) -> u32 { return bits(lane) >> 32; }));
    }
  }

  // Sets the result to `value(lane)`.
  template <class F>
  void set(F value) const {
    write(0, tabulate(value));
  }

 private:
  void assign(Lanes<u32>& to, const Lanes<u32>& from) const {
    if (active == ALL_LANES) {
      to = from;
    } else {
      for (int lane : lanes()) to[lane] = from[lane];
    }
  }
};

// Calls `function` with a value of the C++ type that stands for an integer type of PTX.
template <class F>
void with_integer_type(Type type, F function) {
  bool is_signed = type.kind == Type::SIGNED;
  switch (type.bits) {
    case 8:
      return is_signed ? function(s8()) : function(u8());
    case 16:
      return is_signed ? function(s16()) : function(u16());
    case 32:
      return is_signed ? function(s32()) : function(u32());
    default:
      return is_signed ? function(s64()) : function(u64());
  }
}

// Applies a function of one, two or three values to the operands, each of which `read` gives.
template <class Read, class F>
auto apply_to_operands(Read read, F function) {
  auto a = read(1);
  using T = typename decltype(a)::value_type;
  if constexpr (std::is_invocable_v<F, T>) {
    return tabulate([&](int lane) -> T { return function(a[lane]); });
  } else if constexpr (std::is_invocable_v<F, T, T>) {
    auto b = read(2);
    return tabulate([&](int lane) -> T { return function(a[lane], b[lane]); });
  } else {
    auto b = read(2), c = read(3);
    return tabulate([&](int lane) -> T { return function(a[lane], b[lane], c[lane]); });
  }
}
