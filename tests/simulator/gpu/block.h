// The state of a thread block, which Triton calls a program: its warps and its memory.
#pragma once

#include <stdexcept>

#include "cuda/memory.h"
#include "gpu/lanes.h"
#include "gpu/launch.h"

// Ends the launch, and with it the process.
[[noreturn]] inline void fault(const char* what) { throw std::runtime_error(what); }

// Asynchronous operations in the order of issue, which are committed and awaited in groups.
template <class T>
class AsyncGroups {
 public:
  void add(const T& operation) { operations_.push_back(operation); }
  void commit() { ends_.push_back(operations_.size()); }

  // Finishes all but the newest `keep` of the committed groups.
  template <class F>
  void wait(size_t keep, F finish) {
    if (ends_.size() <= keep) return;
    size_t count = ends_[ends_.size() - keep - 1];
    std::for_each_n(operations_.begin(), count, finish);
    operations_.erase(operations_.begin(), operations_.begin() + count);
    ends_.erase(ends_.begin(), ends_.end() - keep);
    for (size_t& end : ends_) end -= count;
  }

  void clear() {
    operations_.clear();
    ends_.clear();
  }

 private:
  std::vector<T> operations_;
  std::vector<size_t> ends_;
};

// A lane's `cp.async`, which lands only when it is waited for.
struct PendingCopy {
  u8* destination;
  int size;
  u8 data[16];
};

constexpr int NO_BARRIER = -1;

struct Warp {
  int index;
  Lanes<u32>* slots;
  Lanes<int> next;  // each lane's next instruction
  u32 live;         // the lanes that have not exited
  u32 carry;        // each lane's carry flag
  int barrier;      // at which it waits
  bool yields;      // whether another warp must run before it can go on
  u64 bytes_requested;
  AsyncGroups<PendingCopy> copies;
  AsyncGroups<u16> wgmma_reads;  // the chunks of shared memory that may still be being read
};

// Shared memory is copied, swizzled and read by tensor cores in chunks of this many bytes.
constexpr int CHUNK = 16;

// Where a chunk lies when the chunks within each row of `width` bytes are swizzled.
inline u32 swizzled(u32 address, int width) {
  return address ^ (address >> 7 & (width / CHUNK - 1)) << 4;
}

struct Block {
  const Kernel& kernel;
  std::vector<Warp> warps;
  std::vector<u8> shared, local;
  std::vector<u16> wgmma_readers;  // of each chunk
  std::array<u32, 16> arrivals;    // the threads at each named barrier
  bool progressed;                 // whether anything happened that a warp may be waiting for
  Counts counts;
  Range last_allocation;

  const u8* shared_to_read(u64 address, int size, int alignment) {
    if (address & (alignment - 1)) fault("misaligned address in shared memory");
    if (address < SHARED_BASE || address + size > shared.size()) {
      fault("illegal address in shared memory");
    }
    return &shared[address];
  }

  u8* shared_to_write(u64 address, int size, int alignment) {
    shared_to_read(address, size, alignment);
    if (wgmma_readers[address / CHUNK]) {
      fault("this overwrites shared memory that a wgmma may still be reading");
    }
    return &shared[address];
  }

  u8* global_memory(u64 address, int size, int alignment) {
    if (address & (alignment - 1)) fault("misaligned address");
    if (!last_allocation.holds(address, size)) last_allocation = allocation_holding(address, size);
    return reinterpret_cast<u8*>(address);
  }

  u8* local_memory(int thread, u64 address, int size) {
    if (!Range{0, u64(kernel.local_bytes)}.holds(address, size)) {
      fault("illegal address in local memory");
    }
    return &local[size_t(thread) * kernel.local_bytes + address];
  }

 private:
  Range allocation_holding(u64 address, int size) const {
    for (auto& variable : kernel.globals) {
      u64 start = reinterpret_cast<u64>(variable.data());
      if (Range range{start, start + variable.size()}; range.holds(address, size)) return range;
    }
    Range range = allocation_at(address).range;
    if (!range.holds(address, size)) fault("illegal address");
    return range;
  }
};
