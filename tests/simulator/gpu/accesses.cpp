// Loads, stores and atomics.
#include "gpu/accesses.h"

#include "gpu/handlers.h"

void count_request(const Step& step, const Lanes<u64>& addresses, u32 lanes, int size) {
  u64 sectors[WARP_SIZE], *end = sectors, highest = 0;
  for (int lane : LanesIn{lanes}) {
    u64 sector = addresses[lane] / SECTOR;
    if (sector > highest || (sector < highest && std::find(sectors, end, sector) == end))
      *end++ = sector;
    highest = std::max(highest, sector);
  }
  Counts& counts = step.block.counts;
  counts.requests++;
  counts.sectors += end - sectors;
  counts.bytes += size * std::popcount(lanes);
  step.warp.bytes_requested += size * std::popcount(lanes);
}

namespace {

// Where shared and local memory lie among generic addresses: above any address of the host.
constexpr Range SHARED_WINDOW = {u64(1) << 60, u64(2) << 60};
constexpr Range LOCAL_WINDOW = {u64(2) << 60, u64(3) << 60};

// `cvta`
void convert_address(Step& step) {
  u64 base = step.has("shared") ? SHARED_WINDOW.start : step.has("local") ? LOCAL_WINDOW.start : 0;
  u64 shift = step.has("to") ? -base : base;
  step.set([&, addresses = step.addresses(1)](int l) { return addresses[l] + shift; });
}

// The checked memory that operand `n` names for each active lane.
Lanes<u8*> locate(const Step& step, int n, int size, bool writes) {
  Block& block = step.block;
  Lanes<u64> addresses = step.addresses(n);
  auto each_lane = [&](auto memory) {
    Lanes<u8*> pointers;
    for (int lane : step.lanes()) pointers[lane] = memory(lane, addresses[lane]);
    return pointers;
  };
  auto shared = [&](int, u64 address) {
    if (writes) return block.shared_to_write(address, size, size);
    return const_cast<u8*>(block.shared_to_read(address, size, size));
  };
  auto local = [&](int lane, u64 address) {
    return block.local_memory(step.warp.index * WARP_SIZE + lane, address, size);
  };
  auto global = [&](int, u64 address) { return block.global_memory(address, size, size); };

  if (step.has("shared")) return each_lane(shared);
  if (step.has("local")) return each_lane(local);
  if (step.has("param")) return std::bit_cast<Lanes<u8*>>(addresses);
  if (step.has("global")) {
    count_request(step, addresses, step.active, size);
    return each_lane(global);
  }
  return each_lane([&](int lane, u64 address) {
    if (SHARED_WINDOW.holds(address, size)) return shared(lane, address - SHARED_WINDOW.start);
    if (LOCAL_WINDOW.holds(address, size)) return local(lane, address - LOCAL_WINDOW.start);
    return global(lane, address);
  });
}

// The integer type in which one register's worth of the instruction's type is moved.
Type storage_type(const Step& step) {
  return {step.type().kind, step.type().bits * step.type().elements};
}

void load(Step& step) {
  with_integer_type(storage_type(step), [&]<class T>(T) {
    auto pointers = locate(step, 1, sizeof(T) * step.parts(0), false);
    Lanes<std::conditional_t<sizeof(T) == 8, T, std::conditional_t<std::is_signed_v<T>, s32, u32>>>
        values{};
    for (int part = 0; part < step.parts(0); part++) {
      for (int lane : step.lanes()) values[lane] = reinterpret_cast<T*>(pointers[lane])[part];
      step.write(0, values, part);
    }
  });
}

void store(Step& step) {
  with_integer_type(storage_type(step), [&]<class T>(T) {
    auto pointers = locate(step, 0, sizeof(T) * step.parts(1), true);
    for (int part = 0; part < step.parts(1); part++) {
      auto values = step.read<T>(1, part);
      for (int lane : step.lanes()) reinterpret_cast<T*>(pointers[lane])[part] = values[lane];
    }
  });
}

template <class T>
T combined(const Step& step, T old, T operand) {
  if (step.has("exch")) return operand;
  if (step.has("add")) return old + operand;
  if constexpr (std::is_integral_v<T>) {
    if (step.has("min")) return std::min(old, operand);
    if (step.has("max")) return std::max(old, operand);
    if (step.has("and")) return old & operand;
    if (step.has("or")) return old | operand;
    if (step.has("xor")) return old ^ operand;
  }
  step.unsupported();
}

// `atom`, which returns the old value, and `red`, which does not.
template <bool returns>
void atomic(Step& step) {
  constexpr int address = returns, operand = address + 1;
  auto update = [&]<class T>(T) {
    auto pointers = locate(step, address, sizeof(T) * step.parts(operand), true);
    for (int part = 0; part < step.parts(operand); part++) {
      Lanes<T> values = step.read<T>(operand, part), olds{};
      Lanes<T> swapped = step.has("cas") ? step.read<T>(operand + 1) : olds;
      for (int l : step.lanes()) {
        T& cell = reinterpret_cast<T*>(pointers[l])[part];
        olds[l] = cell;
        cell = !step.has("cas")    ? combined(step, cell, values[l])
               : cell == values[l] ? swapped[l]
                                   : cell;
      }
      if (returns) step.write(0, olds, part);
    }
  };
  if (!step.type().is_float()) return with_integer_type(step.type(), update);
  if (step.type().bits < 32) step.unsupported();
  step.type().bits == 32 ? update(float()) : update(double());
}

void prefetch(Step& step) {
  constexpr int cache_line = 128;
  if (step.has("global")) step.warp.bytes_requested += cache_line * std::popcount(step.active);
}

}  // namespace

const Handlers MEMORY_HANDLERS = {
    {"ld", load},
    {"st", store},
    {"atom", atomic<true>},
    {"red", atomic<false>},
    {"cvta", convert_address},
    {"prefetch", prefetch},
    {"createpolicy", [](Step&) {}},
};
