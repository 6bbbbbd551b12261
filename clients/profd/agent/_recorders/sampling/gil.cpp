// What the agent does with CPython's GIL itself. gil.py passes the addresses, and checks the layouts
// that are assumed here.
//
// It takes the GIL at the moment when a stack sample is due, and notes what the job was doing then.
// A thread that wants the GIL waits 5 ms before it asks the holder to drop it. By then the job has
// usually released it in a torch call, so samples would land on those calls and miss the Python
// code between them. This makes the same request as CPython's take_gil, without the wait.
//
// It also keeps the agent's threads out of a fork in C, after which Python does not renew the GIL.
// The child would wait for ever for a thread that held the GIL, or had asked for it.

#include <poll.h>
#include <pthread.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace {

struct Gil {  // struct _gil_runtime_state
  unsigned long interval;
  char* holder;
  int locked;
  unsigned long switches;
  pthread_cond_t released;
  pthread_mutex_t mutex;
  pthread_cond_t switched;
  pthread_mutex_t switch_mutex;
};

struct Python {
  void* (*save_thread)();
  void (*restore_thread)(void*);
  int (*is_finalizing)();
  char *(*own_state)(), *(*running_state)();
  Gil* gil;
  int *drop_request, *eval_breaker;  // the interpreter's; null from Python 3.13 on
  const uint64_t (*agent_threads)[8];
  size_t breaker_at, ident_at;       // offsets in a thread state
};

struct Moment {
  uint64_t time, holder;  // Unix nanoseconds, and the holder's ident or 0
  char system_call[48];
};

struct File {  // the job may have closed its number, and opened another file with it
  int64_t number;
  uint64_t device, inode;
};

ssize_t read_if_intact(const File& file, char* text, size_t size) {
  struct stat status;
  if (syscall(SYS_fstat, file.number, &status) != 0) return 0;
  if (status.st_dev != file.device || status.st_ino != file.inode) return 0;
  return pread(int(file.number), text, size, 0);
}

Python python;
bool enabled;

// A thread that drops the GIL on request waits until another has taken it. Once Python finalises,
// none can, so no request may be made.
bool may_ask() { return __atomic_load_n(&enabled, __ATOMIC_ACQUIRE) && !python.is_finalizing(); }

uint64_t ident_of(char* state) {
  return state ? *reinterpret_cast<uint64_t*>(state + python.ident_at) : 0;
}

uintptr_t* breaker_of(char* state) {
  return reinterpret_cast<uintptr_t*>(state + python.breaker_at);
}

// The holder can neither release the GIL nor free its state while the mutex is held.
uint64_t ask_for_gil() {
  uint64_t ident = 0;
  if (!may_ask()) return ident;
  pthread_mutex_lock(&python.gil->mutex);
  if (may_ask() && __atomic_load_n(&python.gil->locked, __ATOMIC_RELAXED) == 1) {
    char* holder = __atomic_load_n(&python.gil->holder, __ATOMIC_RELAXED);
    ident = ident_of(holder);
    if (python.drop_request) {
      __atomic_store_n(python.drop_request, 1, __ATOMIC_RELAXED);
      __atomic_store_n(python.eval_breaker, 1, __ATOMIC_RELAXED);
    } else {
      __atomic_fetch_or(breaker_of(holder), 1, __ATOMIC_SEQ_CST);
    }
  }
  pthread_mutex_unlock(&python.gil->mutex);
  return ident;
}

// Forks.

constexpr int POLL_MICROSECONDS = 100, POLLS_FOR_AGENT = 10000, POLLS_FOR_OTHERS = 50;
thread_local bool taken_for_fork;

uint64_t holder_ident() { return python.gil->locked == 1 ? ident_of(python.gil->holder) : 0; }

// A thread that forks without the GIL takes it, as os.fork would have it. But it never queues behind
// one of the job's threads, which may be waiting for a lock that this one has. It only gives such a
// thread a moment, as that may be one of the agent's that is beginning or ending.
void before_fork() {
  char* state = python.is_finalizing() ? nullptr : python.own_state();
  for (int polls = 0; state; polls++) {
    pthread_mutex_lock(&python.gil->mutex);
    uint64_t holder = holder_ident(), running = ident_of(python.running_state());
    pthread_mutex_unlock(&python.gil->mutex);
    if (holder == pthread_self() || running == pthread_self()) return;
    if (!holder) {
      python.restore_thread(state);
      taken_for_fork = true;
      return;
    }
    bool is_agents = false;
    for (uint64_t ident : *python.agent_threads) is_agents |= ident == holder;
    if (polls >= (is_agents ? POLLS_FOR_AGENT : POLLS_FOR_OTHERS)) return;
    usleep(POLL_MICROSECONDS);
  }
}

void after_fork() {
  if (taken_for_fork) python.save_thread();
  taken_for_fork = false;
}

// The threads that were waiting for the GIL do not exist here.
void in_forked_child() {
  if (!python.is_finalizing() && python.own_state() && holder_ident() == pthread_self()) {
    Gil& gil = *python.gil;
    gil.mutex = gil.switch_mutex = PTHREAD_MUTEX_INITIALIZER;
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&gil.released, &monotonic);
    pthread_cond_init(&gil.switched, &monotonic);
    if (!python.drop_request) {
      *breaker_of(gil.holder) &= ~uintptr_t(1);
    } else if (*python.drop_request) {
      // Python works the breaker out again at the next switch. Left set, it stops a traced thread.
      *python.drop_request = *python.eval_breaker = 0;
    }
  }
  after_fork();
}

}  // namespace

// Each of these is called with the GIL held.

EXPORT void gil_bind(const Python* given) {
  if (!python.gil) {
    python = *given;
    pthread_atfork(before_fork, after_fork, in_forked_child);
  }
  __atomic_store_n(&enabled, true, __ATOMIC_RELEASE);
}

// A request that is being made just now is served before the caller's next bytecode.
EXPORT void gil_stop() {
  pthread_mutex_lock(&python.gil->mutex);
  __atomic_store_n(&enabled, false, __ATOMIC_RELEASE);
  pthread_mutex_unlock(&python.gil->mutex);
}

// Waits without the GIL, and returns whether `socket` is readable. If the time runs out instead, it
// fills in `moment`. `system_call` is a thread's file of that name in /proc. Either number may be -1.
EXPORT bool gil_wait(int socket, uint64_t nanoseconds, const File* system_call, Moment* moment) {
  void* state = python.save_thread();
  pollfd wanted = {socket, POLLIN, 0};
  timespec time = {time_t(nanoseconds / 1000000000), long(nanoseconds % 1000000000)};
  bool readable = ppoll(&wanted, 1, &time, nullptr) > 0;
  if (!readable) {
    ssize_t size = read_if_intact(*system_call, moment->system_call, sizeof moment->system_call - 1);
    moment->system_call[size > 0 ? size : 0] = 0;
    clock_gettime(CLOCK_REALTIME, &time);
    moment->time = uint64_t(time.tv_sec) * 1000000000 + uint64_t(time.tv_nsec);
    moment->holder = ask_for_gil();
  }
  python.restore_thread(state);
  return readable;
}
