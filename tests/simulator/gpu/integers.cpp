// Integer arithmetic, logic and bit fields.
#include "gpu/handlers.h"
#include "gpu/step.h"

namespace {

template <class T>
constexpr u32 BITS = 8 * sizeof(T);

// The type with twice as many bits.
template <class T>
using Widened = std::conditional_t<
    std::is_signed_v<T>,
    std::conditional_t<sizeof(T) == 8, __int128, std::conditional_t<sizeof(T) == 4, s64, s32>>,
    std::conditional_t<sizeof(T) == 8, unsigned __int128,
                       std::conditional_t<sizeof(T) == 4, u64, u32>>>;

// Calls `function` with a value of the type of a scalar instruction that does not saturate.
template <class F>
void with_plain_type(Step& step, F function) {
  if (step.has("sat") || step.has("relu") || step.type().elements > 1) step.unsupported();
  with_integer_type(step.type(), [&]<class T>(T value) {
    if constexpr (sizeof(T) == 1) {
      step.unsupported();
    } else {
      function(value);
    }
  });
}

// Applies a function to operands that all have the instruction's type.
template <class F>
void map_integers(Step& step, F function) {
  with_plain_type(step, [&]<class T>(T) {
    step.write(0, apply_to_operands([&](int n) { return step.read<T>(n); }, function));
  });
}

// The same for a function of two values, which may also be applied to `s16x2` and `u16x2`.
template <class F>
void map_packed_integers(Step& step, F function) {
  if (step.type().elements == 1 && step.has("relu")) {  // which only `s32` takes
    auto a = step.read<s32>(1), b = step.read<s32>(2);
    return step.set([&](int l) -> s32 { return std::max(function(a[l], b[l]), 0); });
  }
  if (step.type().elements == 1) return map_integers(step, function);
  if (step.has("relu")) step.unsupported();
  auto half = [&](u16 a, u16 b) -> u16 {
    return step.type().kind == Type::SIGNED ? function(s16(a), s16(b)) : function(a, b);
  };
  auto a = step.read<u32>(1), b = step.read<u32>(2);
  step.set([&](int l) -> u32 { return half(a[l] >> 16, b[l] >> 16) << 16 | half(a[l], b[l]); });
}

template <class F>
Handler integer_op(F) {
  return [](Step& step) { map_integers(step, F()); };
}

// Extended-precision addition and subtraction, of which multi-word products are made too.
template <bool takes_carry, bool subtracts, bool multiplies>
void add_with_carry(Step& step) {
  with_plain_type(step, [&]<class T>(T) {
    using Unsigned = std::make_unsigned_t<T>;
    auto a = step.read<T>(1), b = step.read<T>(2), last = step.read<T>(multiplies ? 3 : 2);
    u32 carries = 0;
    step.set([&](int l) -> T {
      auto product = Widened<T>(a[l]) * b[l] >> (step.has("hi") ? BITS<T> : 0);
      __int128 left = Unsigned(multiplies ? product : a[l]), right = Unsigned(last[l]);
      right += takes_carry && (step.warp.carry >> l & 1);
      __int128 sum = subtracts ? left - right : left + right;
      carries |= u32(sum >> BITS<T> & 1) << l;
      return sum;
    });
    if (step.has("cc"))
      step.warp.carry = (step.warp.carry & ~step.active) | (carries & step.active);
  });
}

void add_integers(Step& step) {
  if (step.has("cc")) return add_with_carry<false, false, false>(step);
  map_packed_integers(step, [](auto a, auto b) { return a + b; });
}

void subtract_integers(Step& step) {
  if (step.has("cc")) return add_with_carry<false, true, false>(step);
  map_integers(step, [](auto a, auto b) { return a - b; });
}

// `mul` and `mad`.
template <bool adds>
void multiply_integers(Step& step) {
  if (step.has("cc")) return add_with_carry<false, false, true>(step);
  with_plain_type(step, [&]<class T>(T) {
    auto a = step.read<T>(1), b = step.read<T>(2);
    auto finish = [&](auto product) {
      using Result = decltype(product(0));
      auto addend = adds ? step.read<Result>(3) : Lanes<Result>{};
      step.set([&](int l) -> Result { return product(l) + addend[l]; });
    };
    if (step.has("lo")) {
      finish([&](int l) -> T { return a[l] * b[l]; });
    } else if (step.has("hi")) {
      finish([&](int l) -> T { return Widened<T>(a[l]) * b[l] >> BITS<T>; });
    } else if constexpr (sizeof(T) < 8) {
      finish([&](int l) -> Widened<T> { return Widened<T>(a[l]) * b[l]; });
    } else {
      step.unsupported();
    }
  });
}

// As on a GPU, dividing by zero gives all ones, and nothing traps.
template <class T>
T quotient(T a, T b) {
  if (b == 0) return T(-1);
  return std::is_signed_v<T> && b == T(-1) ? -a : a / b;
}

template <class T>
T shifted_left(T value, u32 count) {
  return count < BITS<T> ? value << count : 0;
}

template <class T>
T shifted_right(T value, u32 count) {
  T clamped = value >> std::min(count, BITS<T> - 1);
  return std::is_signed_v<T> || count < BITS<T> ? clamped : 0;
}

template <bool left>
void shift(Step& step) {
  with_plain_type(step, [&]<class T>(T) {
    auto value = step.read<T>(1);
    auto count = step.read<u32>(2);
    step.set([&](int l) {
      return left ? shifted_left(value[l], count[l]) : shifted_right(value[l], count[l]);
    });
  });
}

void funnel_shift(Step& step) {
  auto low = step.read<u32>(1), high = step.read<u32>(2), counts = step.read<u32>(3);
  bool wraps = step.has("wrap"), left = step.has("l");
  step.set([&](int l) -> u32 {
    u32 count = wraps ? counts[l] % 32 : std::min(counts[l], 32u);
    u64 both = u64(high[l]) << 32 | low[l];
    return left ? both << count >> 32 : both >> count;
  });
}

void extract_field(Step& step) {
  with_plain_type(step, [&]<class T>(T) {
    auto value = step.read<T>(1);
    auto start = step.read<u8>(2), length = step.read<u8>(3);
    step.set([&](int l) -> T {
      u32 unwanted = BITS<T> - std::min<u32>(length[l], BITS<T>);
      return shifted_right(shifted_left(shifted_right(value[l], start[l]), unwanted), unwanted);
    });
  });
}

void insert_field(Step& step) {
  with_plain_type(step, [&]<class T>(T) {
    auto field = step.read<T>(1), rest = step.read<T>(2);
    auto start = step.read<u8>(3), length = step.read<u8>(4);
    step.set([&](int l) -> T {
      T mask = shifted_left<T>(low_bits(~u64(0), length[l]), start[l]);
      return (rest[l] & ~mask) | (shifted_left(field[l], start[l]) & mask);
    });
  });
}

// Each digit of the selector names a byte, and its top bit asks for that byte's sign.
void permute_bytes(Step& step) {
  auto low = step.read<u32>(1), high = step.read<u32>(2), selector = step.read<u32>(3);
  step.set([&](int l) {
    u32 result = 0;
    for (int n = 0; n < 4; n++) {
      u32 digit = selector[l] >> 4 * n;
      u32 byte = (digit & 4 ? high[l] : low[l]) >> 8 * (digit & 3) & 0xFF;
      result |= (digit & 8 ? (byte >> 7) * 0xFF : byte) << 8 * n;
    }
    return result;
  });
}

void apply_truth_table(Step& step) {
  u32 table = step.uniform(4);
  map_integers(step, [=](auto a, auto b, auto c) {
    decltype(a) result = 0;
    for (int row = 0; row < 8; row++) {
      if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
    }
    return result;
  });
}

template <class T>
T reversed_bits(T value) {
  T result = 0;
  for (u32 n = 0; n < BITS<T>; n++) result = result << 1 | (value >> n & 1);
  return result;
}

template <class T>
auto as_unsigned(T value) {
  return std::make_unsigned_t<T>(value);
}

}  // namespace

const Handlers INTEGER_HANDLERS = {
    {"add", add_integers},
    {"sub", subtract_integers},
    {"mul", multiply_integers<false>},
    {"mad", multiply_integers<true>},
    {"addc", add_with_carry<true, false, false>},
    {"subc", add_with_carry<true, true, false>},
    {"madc", add_with_carry<true, false, true>},
    {"div", integer_op([](auto a, auto b) { return quotient(a, b); })},
    {"rem", integer_op([](auto a, auto b) { return b ? a - quotient(a, b) * b : -1; })},
    {"min",
     [](Step& step) { map_packed_integers(step, [](auto a, auto b) { return a < b ? a : b; }); }},
    {"max",
     [](Step& step) { map_packed_integers(step, [](auto a, auto b) { return a > b ? a : b; }); }},
    {"abs", integer_op([](auto a) { return a < 0 ? -a : a; })},
    {"neg", integer_op([](auto a) { return -a; })},
    {"and", integer_op([](auto a, auto b) { return a & b; })},
    {"or", integer_op([](auto a, auto b) { return a | b; })},
    {"xor", integer_op([](auto a, auto b) { return a ^ b; })},
    {"not", integer_op([](auto a) { return ~a; })},
    {"shl", shift<true>},
    {"shr", shift<false>},
    {"shf", funnel_shift},
    {"bfe", extract_field},
    {"bfi", insert_field},
    {"prmt", permute_bytes},
    {"lop3", apply_truth_table},
    {"clz", integer_op([](auto a) { return std::countl_zero(as_unsigned(a)); })},
    {"popc", integer_op([](auto a) { return std::popcount(as_unsigned(a)); })},
    {"brev", integer_op([](auto a) { return reversed_bits(a); })},
};
