// Asynchronous copies between global and shared memory: `cp.async`, and tensor copies (TMA).
#include <cstring>

#include "gpu/accesses.h"
#include "gpu/barriers.h"
#include "gpu/handlers.h"
#include "gpu/tensor_map.h"

namespace {

// Nearly every copy is of a whole chunk, which takes one instruction if its size is a constant.
void copy_bytes(u8* to, const u8* from, int size) {
  size == CHUNK ? memcpy(to, from, CHUNK) : memcpy(to, from, size);
}

// Until a copy is waited for, its destination reads as NaN.
void start_copy(Step& step) {
  auto destinations = step.addresses(0), sources = step.addresses(1);
  int size = step.uniform(2);
  auto read_sizes = step.read<u32>(step.operands() > 3 ? 3 : 2);  // the rest is filled with zeros
  std::array<u8, CHUNK> poison;
  poison.fill(POISON);
  u32 reading = 0;
  for (u64 source : sources) __builtin_prefetch(reinterpret_cast<const void*>(source));
  for (int lane : step.lanes()) {
    PendingCopy copy{step.block.shared_to_write(destinations[lane], size, size), size};
    if (u32 read = read_sizes[lane]) {
      const u8* source = step.block.global_memory(sources[lane], read, size);
      copy_bytes(copy.data, source, read);
      reading |= 1u << lane;
    }
    copy_bytes(copy.destination, poison.data(), size);
    step.warp.copies.add(copy);
  }
  if (reading) count_request(step, sources, reading, size);
}

void finish_copy(const PendingCopy& copy) { copy_bytes(copy.destination, copy.data, copy.size); }

void async_copy(Step& step) {
  auto& copies = step.warp.copies;
  if (step.has("mbarrier")) {
    step.unsupported();
  } else if (step.has("commit_group")) {
    copies.commit();
  } else if (step.has("wait_group")) {
    copies.wait(step.uniform(0), finish_copy);
  } else if (step.has("wait_all")) {
    copies.commit();
    copies.wait(0, finish_copy);
  } else {
    start_copy(step);
  }
}

// Copies the box that starts at `corner` to or from shared memory, and returns its size in bytes.
u32 copy_box(Step& step, const TensorMap& map, const s64* corner, u32 shared_start, bool loads) {
  if (shared_start % 128 || corner[0] * map.element_bytes % CHUNK) fault("misaligned tensor copy");
  Block& block = step.block;
  u32 rows = 1, shared_address = shared_start;
  for (int axis = 1; axis < map.rank; axis++) rows *= map.box[axis];
  for (u32 row = 0; row < rows; row++) {
    u64 row_address = map.address;
    bool is_inside = true;
    for (u32 axis = 1, rest = row; axis < map.rank; rest /= map.box[axis++]) {
      s64 index = corner[axis] + rest % map.box[axis];
      is_inside &= index >= 0 && index < map.sizes[axis];
      row_address += index * map.strides[axis];
    }
    s64 first = corner[0] * map.element_bytes, row_bytes = s64(map.sizes[0]) * map.element_bytes;
    for (s64 offset = first; offset < first + map.box[0] * map.element_bytes; offset += CHUNK) {
      int size = is_inside && offset >= 0 ? std::clamp<s64>(row_bytes - offset, 0, CHUNK) : 0;
      u8* global = size ? block.global_memory(row_address + offset, size, 1) : nullptr;
      u32 chunk = swizzled(shared_address, map.swizzle_bytes);
      if (loads) {
        u8* shared = block.shared_to_write(chunk, CHUNK, CHUNK);
        memset(shared, map.fills_with_nan ? POISON : 0, CHUNK);
        if (size) copy_bytes(shared, global, size);
      } else if (size) {
        memcpy(global, block.shared_to_read(chunk, CHUNK, CHUNK), size);
      }
      block.counts.bytes += size;
      step.warp.bytes_requested += size;
      shared_address += CHUNK;
    }
  }
  return shared_address - shared_start;
}

// A load is `[shared], [map, {corner}], [mbarrier]`, and a store `[map, {corner}], [shared]`.
void copy_tensor(Step& step) {
  bool loads = step.has("mbarrier");
  int tensor = loads, shared = !loads;
  for (int lane : step.lanes()) {
    auto& map = *step.read<const TensorMap*>(tensor)[lane];
    s64 corner[5];
    for (int axis = 0; axis < map.rank; axis++)
      corner[axis] = s32(step.slot(tensor, 1 + axis)[lane]);
    u32 bytes = copy_box(step, map, corner, step.addresses(shared)[lane], loads);
    step.block.counts.requests++;
    step.block.counts.sectors += bytes / SECTOR;
    if (loads) arrive_on_mbarrier(step.block, step.addresses(2)[lane], 0, -bytes);
  }
}

void bulk_prefetch(Step& step) {
  auto addresses = step.addresses(0);
  for (int lane : step.lanes()) {
    u32 size = step.slot(1)[lane];
    step.block.global_memory(addresses[lane], size, CHUNK);
    step.warp.bytes_requested += size;
  }
}

void bulk_copy(Step& step) {
  if (step.has("commit_group") || step.has("wait_group")) return;  // these copies land at once
  if (step.has("prefetch") && !step.has("tensor")) return bulk_prefetch(step);
  bool is_plain =
      !(step.has("prefetch") || step.has("reduce") || step.has("im2col") || step.has("multicast"));
  if (!step.has("tensor") || !is_plain) step.unsupported();
  copy_tensor(step);
}

}  // namespace

const Handlers COPY_HANDLERS = {
    {"cp", [](Step& step) { step.has("bulk") ? bulk_copy(step) : async_copy(step); }},
};
