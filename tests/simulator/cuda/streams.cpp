#include "cuda/streams.h"

#include <atomic>
#include <map>
#include <utility>

#include "cuda/clock.h"

namespace {

auto& captures = *new std::map<Stream, std::shared_ptr<Capture>>;
std::atomic<uint64_t> next_handle = 0x1000;
thread_local cudaStreamCaptureMode thread_capture_mode = cudaStreamCaptureModeGlobal;

int invalidate(Capture& capture) {
  capture.is_invalidated = true;
  return reported(cudaErrorStreamCaptureUnsupported);
}

// By the rules of `cudaThreadExchangeStreamCaptureMode`.
bool forbids_unsafe_calls(const Capture& capture) {
  if (capture.thread == std::this_thread::get_id()) {
    return capture.mode != cudaStreamCaptureModeRelaxed &&
           thread_capture_mode != cudaStreamCaptureModeRelaxed;
  }
  return capture.mode == cudaStreamCaptureModeGlobal &&
         thread_capture_mode == cudaStreamCaptureModeGlobal;
}

}  // namespace

std::shared_ptr<Capture> capture_of(Stream stream) {
  std::lock_guard lock(api_mutex);
  return captures.contains(stream) ? captures[stream] : nullptr;
}

void join_capture(Stream stream, std::shared_ptr<Capture> capture) {
  std::lock_guard lock(api_mutex);
  if (capture->graph) captures[stream] = capture;
}

int enqueue(Stream stream, Work work) {
  auto capture = capture_of(stream);
  if (!capture) return reported(work());
  std::lock_guard lock(api_mutex);
  if (capture->is_invalidated || !capture->graph)
    return reported(cudaErrorStreamCaptureInvalidated);
  capture->graph->push_back(std::move(work));
  return cudaSuccess;
}

int check_capture_mode() {
  std::lock_guard lock(api_mutex);
  for (auto& [stream, capture] : captures) {
    if (forbids_unsafe_calls(*capture)) return invalidate(*capture);
  }
  return cudaSuccess;
}

extern "C" {

// For `simulated_ops.py`, which records PyTorch's own ops in a graph as calls back into Python.
int simulator_enqueue(Stream stream, int (*callback)()) { return enqueue(stream, callback); }

int cudaStreamCreateWithFlags(uint64_t* stream, unsigned) {
  return answer(stream, next_handle += 16);
}
int cudaStreamCreateWithPriority(uint64_t* stream, unsigned flags, int) {
  return cudaStreamCreateWithFlags(stream, flags);
}
int cudaStreamGetPriority(Stream, int* priority) { return answer(priority, 0); }

int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return answer(greatest, -5);
}

int cudaStreamSynchronize(Stream stream) {
  if (auto capture = capture_of(stream)) return invalidate(*capture);
  is_timing = false;
  return check_capture_mode();
}

int cudaStreamQuery(Stream stream) { return cudaStreamSynchronize(stream); }

// It would wait for the captured stream too, so no mode allows it.
int cudaDeviceSynchronize() {
  std::lock_guard lock(api_mutex);
  is_timing = false;
  return captures.empty() ? cudaSuccess : invalidate(*captures.begin()->second);
}

int cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return answer(mode, std::exchange(thread_capture_mode, *mode));
}

int cudaStreamBeginCapture(Stream stream, cudaStreamCaptureMode mode) {
  std::lock_guard lock(api_mutex);
  if (!stream) return reported(cudaErrorStreamCaptureUnsupported);
  if (captures.contains(stream)) return reported(cudaErrorIllegalState);
  captures[stream] =
      std::make_shared<Capture>(new Graph, next_handle += 16, mode, std::this_thread::get_id());
  return cudaSuccess;
}

int cudaStreamEndCapture(Stream stream, Graph** graph) {
  std::lock_guard lock(api_mutex);
  auto capture = capture_of(stream);
  if (!capture) return reported(cudaErrorIllegalState);
  std::erase_if(captures, [&](auto& entry) { return entry.second == capture; });
  *graph = std::exchange(capture->graph, nullptr);
  if (!capture->is_invalidated) return cudaSuccess;
  delete std::exchange(*graph, nullptr);
  return reported(cudaErrorStreamCaptureInvalidated);
}

int cudaStreamIsCapturing(Stream stream, int* status) {
  auto capture = capture_of(stream);
  if (!capture) return answer(status, cudaStreamCaptureStatusNone);
  return answer(status, capture->is_invalidated ? cudaStreamCaptureStatusInvalidated
                                                : cudaStreamCaptureStatusActive);
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return CUresult(cudaStreamIsCapturing(stream, reinterpret_cast<int*>(status)));
}

int cudaStreamGetCaptureInfo(Stream stream, int* status, uint64_t* id, Graph** graph) {
  if (auto capture = capture_of(stream)) {
    if (id) *id = capture->id;
    if (graph) *graph = capture->graph;
  }
  return cudaStreamIsCapturing(stream, status);
}

int cudaGraphGetNodes(Graph* graph, void*, size_t* count) { return answer(count, graph->size()); }
int cudaGraphInstantiateWithFlags(Graph** executable, Graph* graph, uint64_t) {
  return answer(executable, new Graph(*graph));
}

int cudaGraphDestroy(Graph* graph) {
  delete graph;
  return cudaSuccess;
}

int cudaGraphExecDestroy(Graph* executable) { return cudaGraphDestroy(executable); }

int cudaGraphLaunch(Graph* executable, Stream stream) {
  if (capture_of(stream)) return reported(cudaErrorStreamCaptureUnsupported);
  for (Work& work : *executable) {
    if (int error = work()) return reported(error);
  }
  return cudaSuccess;
}

}  // extern "C"
