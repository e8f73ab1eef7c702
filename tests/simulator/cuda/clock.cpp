// The clock, the events that read it, and the log of launches.
#include "cuda/clock.h"

#include <atomic>
#include <cstdio>
#include <utility>

#include "cuda/streams.h"

struct Event {
  bool is_timed;
  double microseconds = 0;
  std::shared_ptr<Capture> capture;
};

namespace {

std::atomic<double> clock_microseconds;
std::atomic<u64> launches_so_far;

// More work takes longer, so that a tuner has something to choose by.
double made_up_microseconds(const Launch& launch, const Counts& counts) {
  double on_one_processor =
      std::max({counts.instructions / 7e3, counts.flops / 6e6, counts.sectors / 1250.0});
  return 1 + on_one_processor / std::min<u64>(PROCESSORS, launch.blocks());
}

void log_launch(const Launch& launch, const Counts& counts) {
  const char* path = getenv("SIMULATOR_LOG");
  FILE* log = path ? fopen(path, "a") : nullptr;
  if (!log) return;
  fprintf(log,
          R"({"kernel": "%s", "programs": %lu, "instructions": %lu, "flops": %lu, )"
          R"("requests": %lu, "sectors": %lu, "bytes": %lu, "early_bytes": %lu})"
          "\n",
          launch.kernel->name.c_str(), launch.blocks(), counts.instructions, counts.flops,
          counts.requests, counts.sectors, counts.bytes, counts.early_bytes);
  fclose(log);
}

}  // namespace

void run_on_clock(const Launch& launch) {
  static auto& durations = *new std::map<std::pair<const Kernel*, u64>, double>;
  std::pair key(launch.kernel, launch.blocks());
  std::unique_lock lock(api_mutex);
  if (!is_timing || !durations.contains(key)) {
    lock.unlock();
    // Every other launch takes its blocks and warps backwards, so a missing barrier tends to show.
    Counts counts = execute(launch, launches_so_far++ % 2);
    lock.lock();
    log_launch(launch, counts);
    durations[key] = made_up_microseconds(launch, counts);
  }
  clock_microseconds += durations[key];
}

extern "C" {

int cudaEventCreateWithFlags(Event** event, unsigned flags) {
  return answer(event, new Event{!(flags & cudaEventDisableTiming)});
}

int cudaEventDestroy(Event* event) {
  delete event;
  return cudaSuccess;
}

int cudaEventRecord(Event* event, Stream stream) {
  event->capture = capture_of(stream);
  event->microseconds = clock_microseconds;
  if (event->is_timed) is_timing = !is_timing;
  return cudaSuccess;
}

int cudaEventRecordWithFlags(Event* event, Stream stream, unsigned) {
  return cudaEventRecord(event, stream);
}

int cudaEventQuery(Event* event) {
  return event->capture ? reported(cudaErrorCapturedEvent) : check_capture_mode();
}

int cudaEventSynchronize(Event* event) {
  is_timing = false;
  return cudaEventQuery(event);
}

int cudaEventElapsedTime(float* milliseconds, Event* start, Event* end) {
  return answer(milliseconds, (end->microseconds - start->microseconds) / 1e3);
}

int cudaStreamWaitEvent(Stream stream, Event* event, unsigned) {
  if (event->capture) join_capture(stream, event->capture);
  return cudaSuccess;
}

}  // extern "C"
