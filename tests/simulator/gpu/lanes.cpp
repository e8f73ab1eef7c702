// Exchanges between the lanes of a warp.
#include "gpu/handlers.h"
#include "gpu/step.h"

namespace {

void shuffle(Step& step) {
  auto values = step.read<u32>(1);
  auto operand = step.read<s32>(2), limits = step.read<s32>(3);
  bool butterfly = step.has("bfly"), indexed = step.has("idx"), up = step.has("up");
  Lanes<u32> in_range;
  auto sources = tabulate([&](int lane) {
    int b = operand[lane] & 31, segment = limits[lane] >> 8 & 31;
    int limit = (lane & segment) | (limits[lane] & 31 & ~segment);
    int source = butterfly ? lane ^ b
                 : indexed ? (lane & segment) | (b & ~segment)
                 : up      ? lane - b
                           : lane + b;
    in_range[lane] = up ? source >= limit : source <= limit;
    return in_range[lane] ? source : lane;
  });
  step.set([&](int lane) { return values[sources[lane]]; });
  if (step.parts(0) > 1) step.write(0, in_range, 1);
}

void vote(Step& step) {
  if (!step.has("ballot") && !step.has("all") && !step.has("any")) step.unsupported();
  u32 ayes = step.predicate(1) & step.active;
  u32 result = step.has("ballot") ? ayes : step.has("all") ? ayes == step.active : ayes != 0;
  step.set([&](int) { return result; });
}

// `redux`
void reduce_lanes(Step& step) {
  if (step.type().is_float() || step.uniform(2) != step.active) step.unsupported();
  auto value = [&](int lane) -> s64 {
    u32 bits = step.slot(1)[lane];
    return step.type().kind == Type::SIGNED ? s64(s32(bits)) : s64(bits);
  };
  s64 total = value(*step.lanes());
  for (int lane : LanesIn{step.active & (step.active - 1)}) {
    s64 x = value(lane);
    total = step.has("add")   ? total + x
            : step.has("max") ? std::max(total, x)
            : step.has("min") ? std::min(total, x)
            : step.has("and") ? total & x
            : step.has("or")  ? total | x
                              : total ^ x;
  }
  step.set([&](int) -> u32 { return total; });
}

void elect(Step& step) {
  u32 leader = *step.lanes();
  step.set([&](int) { return leader; });
  step.write(0, tabulate([&](u32 lane) -> u32 { return lane == leader; }), 1);
}

}  // namespace

const Handlers LANE_HANDLERS = {
    {"shfl", shuffle}, {"vote", vote}, {"redux", reduce_lanes}, {"elect", elect}};
