// When each piece of work runs. Nothing really does: work gets a start and an end as soon as they
// can be known, and has ended once the host's clock has passed that end.
//
// Docs: a stream runs its work in order, and a launch returns before the work is done.
// Guesses: the delays below, and that streams never slow each other.
// The default stream waits for no other, which is right for the non-blocking ones of torch.
#include "simulator.h"

namespace sim {
namespace {

constexpr size_t QUEUE_DEPTH = 1024;
constexpr Ns LAUNCH_LATENCY = 3000;
constexpr Ns GAP_BETWEEN_KERNELS = 1000;

auto& streams = *new std::vector<Stream*>;
auto& default_streams = *new std::map<int, Stream*>;
cudaError_t failure = cudaSuccess;
Ns failure_at = 0;
bool held = false;
Ns released_at = 0;

// Gives the stream's next work its times. Returns false if they cannot be known yet.
bool place_next(Stream& stream) {
  Work& work = *stream.unplaced.front();
  if (held || (work.after && !work.after->end)) return false;
  work.start = std::max({
      work.submitted + LAUNCH_LATENCY,
      stream.free_at + (work.length ? GAP_BETWEEN_KERNELS : 0),
      work.after ? work.after->end : 0,
      released_at,
  });
  if (failure && work.start >= failure_at) return false;
  Ns ready = work.meet ? work.meet(work.start) : work.start;
  if (!ready) return false;

  work.end = ready + work.length;
  if (work.failure) {
    failure = work.failure;
    failure_at = work.end;
  }
  if (!work.meet) truth.busy_ns += work.length;
  if (work.traced) trace_work(work, stream);
  work.after.reset();  // or the chain would hold all the work that there ever was
  stream.free_at = work.end;
  stream.ends.push_back(work.end);
  stream.unplaced.pop_front();
  return true;
}

bool is_full(Stream& stream) {
  Lock lock;
  advance();
  Ns time = now();
  while (!stream.ends.empty() && stream.ends.front() <= time) stream.ends.pop_front();
  return stream.ends.size() + stream.unplaced.size() >= QUEUE_DEPTH;
}

}  // namespace

Stream& new_stream(int device) {
  Lock lock;
  streams.push_back(new Stream{device, int(streams.size()) + 13});
  return *streams.back();
}

Stream& stream_of(cudaStream_t handle) {
  if (handle && handle != cudaStreamLegacy && handle != cudaStreamPerThread) {
    return *reinterpret_cast<Stream*>(handle);
  }
  Lock lock;
  Stream*& stream = default_streams[current_device];
  if (!stream) {
    stream = &new_stream(current_device);
    stream->id = 7;  // as in real traces
  }
  return *stream;
}

// Queues the work, or adds it to the graph that the stream is capturing.
cudaError_t submit(Stream& stream, Work work, uint32_t correlation) {
  if (Lock lock; is_capturing(stream)) {
    if (stream.capture->spoiled) return fail(cudaErrorStreamCaptureInvalidated);
    work.after.reset();
    if (work.length || work.event) stream.capture->nodes.push_back(std::move(work));
    return cudaSuccess;
  }
  while (is_full(stream)) {
    CHECK(device_failure());
    sched_yield();
  }
  Lock lock;
  work.submitted = now();
  work.correlation = correlation;
  work.traced = is_traced(work);
  stream.last = std::make_shared<Work>(std::move(work));
  if (auto event = std::move(stream.last->event)) {
    event->work = stream.last;
    event->capture = nullptr;
  }
  stream.unplaced.push_back(stream.last);
  advance();
  return cudaSuccess;
}

void advance() {
  Lock lock;
  bool moved = true;
  while (std::exchange(moved, false)) {
    for (Stream* stream : streams) {
      while (!stream->unplaced.empty() && place_next(*stream)) moved = true;
    }
  }
}

void hold(bool on) {
  Lock lock;
  if (held && !on) released_at = now();
  held = on;
}

bool ended(const WorkPtr& work) {
  Lock lock;
  advance();
  return !work || (work->end && work->end <= now());
}

WorkPtr last_of(Stream& stream) {
  Lock lock;
  return stream.last;
}

// Docs: by default, a process with fewer contexts than cores spins while it waits.
cudaError_t wait_for(const WorkPtr& work) {
  truth.syncs++;
  while (!ended(work) && !device_failure()) sched_yield();
  return device_failure();
}

cudaError_t wait_for_device() {
  std::vector<WorkPtr> lasts;
  {
    Lock lock;
    for (Stream* stream : streams) {
      if (stream->device == current_device) lasts.push_back(stream->last);
    }
  }
  for (const WorkPtr& last : lasts) {
    while (!ended(last) && !device_failure()) sched_yield();
  }
  return wait_for(nullptr);
}

// Docs: after an assert or a bad address in a kernel, CUDA is of no more use to the process, and
// any call may return that error. The host learns of it only once the kernel has run.
cudaError_t device_failure() {
  Lock lock;
  return failure && failure_at <= now() ? fail(failure) : cudaSuccess;
}

}  // namespace sim
