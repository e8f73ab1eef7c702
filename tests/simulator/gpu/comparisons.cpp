// Comparisons, and the choice between two values.
#include "gpu/formats.h"
#include "gpu/handlers.h"

namespace {

template <class T>
Lanes<u32> outcomes_in(int wanted, const Lanes<T>& a, const Lanes<T>& b) {
  return tabulate([&](int l) -> u32 {
    int outcome = a[l] < b[l] ? LESS : a[l] == b[l] ? EQUAL : a[l] > b[l] ? GREATER : UNORDERED;
    return (outcome & wanted) != 0;
  });
}

// 1 in each lane in which the comparison holds for an element of operands 1 and 2.
Lanes<u32> compare(const Step& step, int element = 0) {
  Type type = step.instruction.types.back();
  int wanted = step.instruction.comparison;
  if (type.kind == Type::FLOAT && type.bits == 32 && !step.has("ftz")) {
    return outcomes_in(wanted, step.read<float>(1), step.read<float>(2));
  }
  if (type.is_float()) {
    return outcomes_in(wanted, read_floats(step, 1, type, element),
                       read_floats(step, 2, type, element));
  }
  Lanes<u32> holds;
  with_integer_type(
      type, [&]<class T>(T) { holds = outcomes_in(wanted, step.read<T>(1), step.read<T>(2)); });
  return holds;
}

// `setp p|q, a, b, c`. q is the opposite of p, or the result for the second elements of pairs.
void set_predicates(Step& step) {
  auto first = compare(step);
  if (step.operands() == 3 && step.parts(0) == 1) return step.write(0, first);
  u32 results[] = {lanes_where(first), ~lanes_where(first)};
  if (step.type().elements == 2) results[1] = lanes_where(compare(step, 1));
  u32 other = step.operands() > 3 ? step.predicate(3) : 0;
  for (int part = 0; part < step.parts(0); part++) {
    u32 mask = results[part];
    mask = step.has("and") ? mask & other : step.has("or") ? mask | other : mask ^ other;
    step.write(0, tabulate([&](int l) { return mask >> l & 1; }), part);
  }
}

void set_value(Step& step) {
  if (step.type(1).elements > 1 || step.operands() > 3) step.unsupported();
  auto ones = tabulate([](int) { return 1.0; });
  u32 truth = step.type().is_float() ? encode_floats(ones, step.type())[0] : ~0u;
  step.set([&, holds = compare(step)](int l) { return holds[l] ? truth : 0; });
}

template <class T>
void select_as(Step& step) {
  auto yes = step.read<T>(1), no = step.read<T>(2);
  auto condition = step.read<u32>(3);
  step.set([&](int l) { return no[l] ^ ((yes[l] ^ no[l]) & -T(condition[l] & 1)); });
}

void select_value(Step& step) {
  step.type().bits == 64 ? select_as<u64>(step) : select_as<u32>(step);
}

}  // namespace

const Handlers COMPARISON_HANDLERS = {
    {"setp", set_predicates}, {"set", set_value}, {"selp", select_value}};
