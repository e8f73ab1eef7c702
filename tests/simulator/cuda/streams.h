// Streams, and the capture of their work in graphs. Outside a capture, work is done at once.
#pragma once

#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "cuda/state.h"

using Stream = void*;
// It returns a status.
using Work = std::function<int()>;
using Graph = std::vector<Work>;

struct Capture {
  Graph* graph;  // null once the capture has ended
  uint64_t id;
  cudaStreamCaptureMode mode;
  std::thread::id thread;
  bool is_invalidated = false;
};

// Null if the stream is not being captured.
std::shared_ptr<Capture> capture_of(Stream stream);
void join_capture(Stream stream, std::shared_ptr<Capture> capture);

int enqueue(Stream stream, Work work);

// For a call that CUDA deems unsafe during a capture, such as an allocation. If a capture's mode
// forbids it, the capture is invalidated and an error is returned.
int check_capture_mode();
