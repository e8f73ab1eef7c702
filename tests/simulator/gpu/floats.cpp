// Floating-point arithmetic. Approximate instructions are as exact as the C library.
#include <cmath>

#include "gpu/formats.h"
#include "gpu/handlers.h"

namespace {

// Nearly all arithmetic is in fp32, which need not go through double.
template <class F>
void map_singles(Step& step, F function) {
  auto flushed = [flushes = step.has("ftz")](const Lanes<float>& values) {
    return flushes ? tabulate([&](int l) { return flush_denormal(values[l]); }) : values;
  };
  auto result =
      flushed(apply_to_operands([&](int n) { return flushed(step.read<float>(n)); }, function));
  step.set([&](int l) {
    return result[l] != result[l] ? CANONICAL_NAN : std::bit_cast<u32>(result[l]);
  });
}

template <class F>
void map_floats(Step& step, F function) {
  RoundingScope rounding(step);
  Type type = step.type();
  if (type.bits == 32 && !step.has("sat")) return map_singles(step, function);
  Lanes<u64> packed{};
  for (int element = 0; element < type.elements; element++) {
    auto read = [&](int n) { return read_floats(step, n, type, element); };
    auto bits = result_bits(step, apply_to_operands(read, function), type);
    packed = tabulate([&](int l) { return packed[l] | bits[l] << element * type.bits; });
  }
  step.write(0, packed);
}

template <class F>
Handler float_op(F) {
  return [](Step& step) { map_floats(step, F()); };
}

// `min` and `max`. They skip a NaN unless they say `.NaN`, and put -0 below 0.
template <bool largest>
void choose_extreme(Step& step) {
  map_floats(step, [keeps_nan = step.has("NaN")]<class T>(T a, T b) {
    bool a_is_less = (a < b) | ((a == b) & (std::copysign(T(1), a) < 0));
    T extreme = a_is_less == largest ? b : a;
    if (b != b) extreme = keeps_nan ? b : a;
    if (a != a) extreme = keeps_nan ? a : b;
    return extreme;
  });
}

// It works on the bits, which libdevice expects to survive in a NaN too.
void copy_sign(Step& step) {
  auto sign = step.read<u64>(1), size = step.read<u64>(2);
  u64 bit = u64(1) << (step.type().bits - 1);
  step.set([&](int l) { return (sign[l] & bit) | (size[l] & ~bit); });
}

void test_property(Step& step) {
  auto values = read_floats(step, 1, step.type());
  bool finite = step.has("finite");
  step.set([&](int l) -> u32 { return finite ? std::isfinite(values[l]) : std::isinf(values[l]); });
}

}  // namespace

const Handlers FLOAT_HANDLERS = {
    {"add", float_op([](auto a, auto b) { return a + b; })},
    {"sub", float_op([](auto a, auto b) { return a - b; })},
    {"mul", float_op([](auto a, auto b) { return a * b; })},
    {"div", float_op([](auto a, auto b) { return a / b; })},
    {"fma", float_op([](auto a, auto b, auto c) { return std::fma(a, b, c); })},
    {"mad", float_op([](auto a, auto b, auto c) { return std::fma(a, b, c); })},
    {"min", choose_extreme<false>},
    {"max", choose_extreme<true>},
    {"abs", float_op([](auto a) { return std::fabs(a); })},
    {"neg", float_op([](auto a) { return -a; })},
    {"rcp", float_op([](auto a) { return 1 / a; })},
    {"sqrt", float_op([](auto a) { return std::sqrt(a); })},
    {"rsqrt", float_op([](auto a) { return 1 / std::sqrt(a); })},
    {"ex2", float_op([](auto a) { return std::exp2(a); })},
    {"lg2", float_op([](auto a) { return std::log2(a); })},
    {"sin", float_op([](auto a) { return std::sin(a); })},
    {"cos", float_op([](auto a) { return std::cos(a); })},
    {"tanh", float_op([](auto a) { return std::tanh(a); })},
    {"copysign", copy_sign},
    {"testp", test_property},
};
