// Records CUDA events behind the job's work, and works out from them when the device was idle.
//
// A *mark* is one event on each device that the job uses. There is one at a step's boundary, and
// one after a random few of its operators. The device stamps an event once it has run all that was
// queued before it, so it was busy from the mark's recording until that stamp. docs/dev/gpu.md has
// the method. events.py mirrors the structures, and passes the addresses of CUDA's functions.
//
// There is also one ahead of each of NCCL's collectives. It only shows whether a device that no
// longer moves has come to that collective, and is left out of the idle time.
//
// Only the training thread and autograd's threads make marks, and only they call CUDA. In a job
// that takes no steps, the main thread stands in for the first.

#include "events.h"

#include <stddef.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

namespace {

using Ns = int64_t;
Ns least(Ns a, Ns b) { return a < b ? a : b; }
Ns most(Ns a, Ns b) { return a > b ? a : b; }

Ns now(clockid_t clock = CLOCK_MONOTONIC) {
  timespec time;
  clock_gettime(clock, &time);
  return Ns(time.tv_sec) * 1000000000 + time.tv_nsec;
}

constexpr int MAX_DEVICES = 16;
constexpr uint64_t POOL = 256, IDLES = 4096, STEPS = 1024;
constexpr uint64_t READS_AT_ONCE = 16;
constexpr Ns STEP_SPACING = 2000000, COLLECTIVE_SPACING = 1000000;
constexpr Ns MARK_SPACING = 400000, BURST = 256 * MARK_SPACING;  // until the share has adapted
constexpr int QUIET_MARKS = 64, MOST_DOUBLINGS = 7;
constexpr Ns MOST_LATENCY = 100000, LATENCY_CREEP = 50, JITTER = 10000;
constexpr Ns SHORTEST_WORK = 20000, LONG_WAIT = 500000;
// A kernel that ends before its operator returns never delays an event. On an H100 the smallest
// take about 2 microseconds, and between one and four operators in ten launch one.
constexpr Ns WORK_PER_OPERATOR = 600;
constexpr Ns DRIFT = 10000;  // the two clocks part by less than one in this many
constexpr int NOT_READY = 600, RELAXED = 2;

struct Functions {
  int (*get_device)(int*);
  int (*set_device)(int);
  int (*peek_error)();
  int (*take_error)();
  int (*exchange_capture_mode)(int*);
  int (*is_capturing)(void* stream, int*);
  int (*create)(void** event, unsigned flags);
  int (*record)(void* event, void* stream);
  int (*query)(void* event);
  int (*elapsed)(float* ms, void* start, void* end);
  int (*current_stream)(int device, void** stream);
  int (*holds_gil)();
  int (*profiler_type)();
  int (*context_id)(void* context, uint64_t*);  // null before CUDA 12
} cuda;

// What the link thread reads, with no lock. Times are on the host's monotonic clock.
struct Idle { Ns start, end; };
struct Step { Ns number, on_host, on_device, idle_before, since, own_work; };
struct Shared {
  uint64_t devices, has_no_steps;  // Python sets these. The first has a bit for each
  uint64_t operators;              // about how many have run so far
  uint64_t idle_count, step_count;
  Ns since, until;  // the idle time between these is known
  Ns error;
  Idle idles[IDLES];  // the last one may still grow
  Step steps[STEPS];
} shared;

struct Mark {
  Ns time, returned;  // around the call that recorded it
  Ns waiting_since;  // if the operator may have waited for the device
  Ns among_calls;    // a Unix time that gives its place among those of torch's collectives
  uint64_t step, devices, operators;
  char after[64];  // an operator's name. Empty at a step's start
  float tail;      // the chance that the next operator gets no mark
  bool is_first, is_for_collective, in_backward;
};

struct Device {
  void* events[POOL];
  uint64_t context;
  void* last_read;
  Ns stamp;   // of that event, on the device's clock
  Ns offset;  // the host's clock less the device's
  Ns calibrated;
} devices[MAX_DEVICES];

bool locked, is_blind = true;
float unmarked;
uint64_t operators_per_sample;
long process;
Mark marks[POOL];
uint64_t recorded, resolved, running_step;
Ns last_step, due, collective_due, still_pending_at, quiet_marks;
Ns collective_ended = 1;  // in Unix time, and 0 during one
struct { Ns time, busy_until, tail; uint64_t operators; bool was_busy; } previous;
Ns latency = MOST_LATENCY, usual_interval = MARK_SPACING, total_idle;
Ns own_work;
thread_local bool launches, is_autograds;
thread_local struct { const void* call; Ns since; } waiting;
thread_local long this_thread;  // a forked child's is stale until it takes a step

void add_idle(Ns start, Ns end) {
  Idle& last = shared.idles[(shared.idle_count - 1) % IDLES];
  if (shared.idle_count && start - last.end < SHORTEST_WORK && last.end >= shared.since) {
    total_idle += end - last.end;
    store(last.end, end);
  } else if (end - start >= SHORTEST_WORK) {
    total_idle += end - start;
    shared.idles[shared.idle_count % IDLES] = {start, end};
    store(shared.idle_count, shared.idle_count + 1);
  }
}

// Between one mark's stamp and the next mark's recording, the device has run only what was launched
// in between. That is an estimate, and the largest of three:
// - If the host went on launching, the two marks are samples of whether the device is busy then.
// - If it stopped, the unmarked operators have made about as much work as those before the mark.
// - Kernels that are too short to be seen.
// But an operator that began to wait for a busy device has returned only once that was done.
void account(const Mark& mark, Ns stamp) {
  // An idle device takes some microseconds to stamp an event, which differ between machines.
  Ns lag = stamp - mark.returned;
  if (lag > -JITTER) latency = least(most(lag, 0), least(latency + LATENCY_CREEP, MOST_LATENCY));
  bool is_busy = lag > latency + JITTER;
  Ns work = stamp - most(previous.busy_until, mark.time);
  quiet_marks = is_busy ? 0 : quiet_marks + 1;
  if (mark.is_first) {
    store(shared.since, mark.time);
  } else {
    Ns interval = mark.time - previous.time;
    usual_interval += (interval > usual_interval ? 1 : -1) * (usual_interval / 32 + 1);
    Ns room = mark.time - previous.busy_until;
    Ns launching = least(room, 6 * usual_interval) * (previous.was_busy + is_busy) / 2;
    bool has_waited = mark.waiting_since && mark.waiting_since < previous.busy_until + previous.tail;
    Ns unseen = Ns(mark.operators - previous.operators) * WORK_PER_OPERATOR;
    if (interval > 0) unseen = Ns(double(unseen) * double(room) / double(interval));
    if (Ns busy = most(most(launching, previous.tail), unseen); busy < room && !has_waited)
      add_idle(previous.busy_until + busy, mark.time);
  }
  Ns busy_until = most(previous.busy_until, is_busy ? stamp : mark.time);
  Ns tail = is_busy ? Ns(most(work, 0) * mark.tail) : 0;
  previous = {mark.time, busy_until, tail, mark.operators, is_busy};
  if (!*mark.after) {
    shared.steps[shared.step_count % STEPS] = {Ns(mark.step), mark.time, busy_until, total_idle,
                                               shared.since, own_work};
    own_work = 0;
    store(shared.step_count, shared.step_count + 1);
  }
  store(shared.until, busy_until);  // the host may be many steps ahead of the mark
}

// Until the first gradients are reduced, a data-parallel rank's device has waited for no other.
void note_own_work(const Mark& mark, Ns stamp) {
  const Step& step = shared.steps[(shared.step_count - 1) % STEPS];
  if (mark.in_backward && !own_work && step.number == Ns(mark.step) && step.since == shared.since)
    own_work = most(stamp - step.on_device - (total_idle - step.idle_before), 1);
}

// An event passes after it was recorded, after it was last seen to be pending, and before it was
// seen to have passed. Those bounds tie the device's clock to the host's, with no wait.
Ns on_host_clock(Device& device, Ns not_before, Ns time) {
  Ns lower = not_before - device.stamp;
  Ns kept = device.calibrated ? device.offset - (time - device.calibrated) / DRIFT : lower;
  device.offset = least(most(kept, lower), time - device.stamp);
  device.calibrated = time;
  return device.stamp + device.offset;
}

#define TRY(call) \
  if (int error = (call)) return error
#define FOR_EACH_DEVICE(index, mask) \
  for (int index = 0; index < MAX_DEVICES; index++) \
    if ((mask) >> index & 1)

int read_oldest(int& current) {
  const Mark& mark = marks[resolved % POOL];
  Ns asked = now(), latest = 0;
  FOR_EACH_DEVICE(index, mark.devices) {
    if (index != current) TRY(cuda.set_device(current = index));
    int status = cuda.query(devices[index].events[resolved % POOL]);
    if (status == NOT_READY && mark.devices == uint64_t(1) << index) still_pending_at = asked;
    TRY(status);
  }
  FOR_EACH_DEVICE(index, mark.devices) {
    Device& device = devices[index];
    void* event = device.events[resolved % POOL];
    float ms = 0;
    if (index != current) TRY(cuda.set_device(current = index));
    if (device.last_read) TRY(cuda.elapsed(&ms, device.last_read, event));
    device.stamp += Ns(double(ms) * 1e6 + 0.5);
    device.last_read = event;
    latest = most(latest, on_host_clock(device, most(mark.time, still_pending_at), now()));
  }
  still_pending_at = 0;
  (mark.is_for_collective ? note_own_work : account)(mark, latest);
  store(resolved, resolved + 1);
  return 0;
}

// After a reset of the device, or in a context of the job's own, our events would be invalid. And
// the runtime's calls would replace that context.
bool is_in_our_context(int index) {
  uint64_t context = 0;
  if (cuda.context_id && cuda.context_id(nullptr, &context)) return false;
  if (!devices[index].context) devices[index].context = context;
  is_blind |= context != devices[index].context;
  return context == devices[index].context;
}

// Returns NOT_READY where no event may be recorded now.
int check(int index, void*& stream) {
  if (!is_in_our_context(index)) return NOT_READY;
  int status = 0;
  bool failed = cuda.current_stream(index, &stream) || cuda.is_capturing(stream, &status);
  return failed || status ? NOT_READY : 0;
}

int read_and_record(Mark mark, int& current) {
  void* streams[MAX_DEVICES];
  FOR_EACH_DEVICE(index, mark.devices) {
    if (index != current) TRY(cuda.set_device(current = index));
    TRY(check(index, streams[index]));
  }
  for (uint64_t end = resolved + READS_AT_ONCE; resolved < recorded && resolved < end;) {
    int status = read_oldest(current);
    if (status == NOT_READY) break;
    TRY(status);
  }
  // An event takes a place in the queue, and waits if that is full. With the GIL, that would hold
  // up the job's other threads. The pool keeps a part for the rarer marks, and one for `last_read`.
  uint64_t room = mark.is_for_collective ? POOL * 3 / 4 : *mark.after ? POOL / 2 : POOL - 1;
  if (recorded - resolved >= (cuda.holds_gil() ? 1 : room)) return 0;
  FOR_EACH_DEVICE(index, mark.devices) {
    void*& event = devices[index].events[recorded % POOL];
    if (index != current) TRY(cuda.set_device(current = index));
    if (!event) TRY(cuda.create(&event, 0));
    mark.time = now();
    TRY(cuda.record(event, streams[index]));
  }
  mark.returned = now();
  if (!mark.among_calls) mark.among_calls = now(CLOCK_REALTIME);
  mark.is_first = is_blind;
  is_blind &= mark.is_for_collective;
  marks[recorded % POOL] = mark;
  store(recorded, recorded + 1);
  return 0;
}

void make_mark(const char* after, Mark mark = {}) {
  uint64_t used = load(shared.devices);
  if (!used || shared.error || cuda.profiler_type()) {  // the events would be in a profiler's trace
    is_blind = true;
    return;
  }
  // A call on a device with no context would create one. An error that is pending is the job's.
  int own = 0;
  if (cuda.peek_error()) return;
  if (!cuda.get_device(&own) && own < MAX_DEVICES && used >> own & 1 && is_in_our_context(own)) {
    // In the usual mode, a query would spoil a graph that any thread is capturing.
    int mode = RELAXED, current = own;
    if (!cuda.exchange_capture_mode(&mode)) {
      mark.step = load(running_step), mark.devices = used;
      mark.operators = load(shared.operators);
      memcpy(mark.after, after, strnlen(after, sizeof mark.after - 1));
      int error = read_and_record(mark, current);
      if (error != NOT_READY) store(shared.error, Ns(error));
      if (current != own) cuda.set_device(own);
      cuda.exchange_capture_mode(&mode);
    }
  }
  cuda.take_error();  // or torch would blame its next launch for one of ours
}

struct Turn {  // no thread ever waits for another
  bool is_ours = !__atomic_exchange_n(&locked, true, __ATOMIC_ACQUIRE);
  ~Turn() {
    if (is_ours) store(locked, false);
  }
};

bool makes_marks() {
  if (launches || !load(shared.has_no_steps)) return launches;
  if (!this_thread) this_thread = syscall(SYS_gettid);
  return this_thread == process;
}

// An event makes the device switch from any other process that shares it. So they come ever more
// rarely while the job has no work there.
void mark_if_due(const char* after, float tail) {
  Turn turn;
  Ns time = now();
  if (!turn.is_ours || time < due) return;
  Ns doublings = least(quiet_marks / QUIET_MARKS, MOST_DOUBLINGS);
  due = most(due, time - BURST) + (MARK_SPACING << doublings);
  Mark mark = {};
  mark.tail = tail;
  make_mark(after, mark);
}

bool is_collective(const char* scope) { return !strncmp(scope, "nccl:", 5); }

}  // namespace

void device_after_operator(const char* name, bool in_backward) {
  is_autograds |= in_backward;
  launches |= in_backward;
  if (!makes_marks() || !*name) return;
  __atomic_fetch_add(&shared.operators, load(operators_per_sample), __ATOMIC_RELAXED);
  mark_if_due(name, unmarked);
}

// These two see every operator, but only in the steps that the ring records.
void device_on_start(const char* name, const void* call) {
  if (!load(shared.devices) || waiting.call || !makes_marks()) return;
  const char* reads[] = {"aten::copy_", "aten::_local_scalar_dense", "aten::nonzero"};
  for (const char* each : reads)
    if (!strcmp(name, each)) waiting = {call, now()};
}

void device_on_end(const void* call) {
  if (call != waiting.call) return;
  waiting.call = nullptr;
  if (now() - waiting.since < LONG_WAIT) return;
  Mark mark = {};
  mark.waiting_since = waiting.since;
  if (Turn turn; turn.is_ours && quiet_marks < QUIET_MARKS) make_mark("a copy or .item()", mark);
}

// One back end records a collective just before its scope, and the other within it. So the mark
// takes its place among the calls from the end of the previous one.
void device_on_scope_start(const char* name) {
  if (!is_collective(name)) return;
  Mark mark = {};
  mark.is_for_collective = true, mark.in_backward = is_autograds;
  mark.among_calls = __atomic_exchange_n(&collective_ended, 0, __ATOMIC_RELAXED);
  if (!makes_marks()) return;
  Turn turn;
  if (Ns time = now(); turn.is_ours && time >= collective_due) {
    collective_due = most(collective_due, time - BURST) + COLLECTIVE_SPACING;
    make_mark(name, mark);
  }
}

void device_on_scope_end(const char* name) {
  if (is_collective(name)) store(collective_ended, now(CLOCK_REALTIME));
}

void device_set_share(double share) {
  unmarked = float(1 - share);
  share ? store(operators_per_sample, uint64_t(1 / share + 0.5)) : store(is_blind, true);
}

void device_stop() { store(shared.devices, uint64_t(0)); }

EXPORT Shared* device_bind(const Functions* functions, size_t shared_size) {
  cuda = *functions;
  process = getpid();
  return shared_size == sizeof shared ? &shared : nullptr;
}

// These are called without the GIL.

// Step `number` begins now.
EXPORT void device_step(uint64_t number) {
  launches = true;
  store(running_step, number);
  Turn turn;
  if (Ns time = now(); turn.is_ours && time - last_step >= STEP_SPACING) {
    last_step = time;
    make_mark("");
  }
}

// For work, or a wait, that is no operator.
EXPORT void device_mark(const char* name) {
  if (makes_marks()) mark_if_due(name, 0);
}

// Copies the last mark that the device has passed, and the first that it has not. Returns whether
// there is such a pair. The first gets the time at which it was passed. This is for a thread of its
// own, whose device and capture mode it changes. It takes no turn, since the training thread may be
// stuck in one. If that thread moves on meanwhile, the answer is of no use, so ask twice.
EXPORT bool device_backlog(Mark* pair) {
  int mode = RELAXED;
  for (uint64_t at = load(resolved); at < load(recorded); at++) {
    Mark mark = marks[at % POOL];
    FOR_EACH_DEVICE(index, mark.devices) {
      Device device = devices[index];
      uint64_t context = 0;
      if (cuda.set_device(index) || cuda.exchange_capture_mode(&(mode = RELAXED))) return false;
      if (cuda.context_id) cuda.context_id(nullptr, &context);
      if (context != device.context) return false;
      if (cuda.query(device.events[at % POOL]) != NOT_READY) continue;
      pair[0] = marks[(at - 1) % POOL], pair[1] = mark;
      float ms = 0;
      if (!at || !device.last_read || !(pair[0].devices >> index & 1)) return false;
      if (cuda.elapsed(&ms, device.last_read, device.events[(at - 1) % POOL])) return false;
      pair[0].time = device.stamp + device.offset + Ns(double(ms) * 1e6);
      return true;
    }
  }
  return false;
}
