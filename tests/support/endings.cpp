// What tests/jobs/endings.py needs of C: handlers and output of its own, and a native thread.

#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

namespace {

// Its pause is the job's own clean-up, during which other threads go on.
void at_exit() {
  usleep(30000);
  printf("C's exit handler\n");
}

void at_quick_exit_() { dprintf(1, "C's quick exit handler\n"); }

struct Static {
  ~Static() { printf("C++'s destructor\n"); }
} object;

void* call(void* function) {
  reinterpret_cast<void (*)(int)>(function)(4);
  return nullptr;
}

}  // namespace

extern "C" void begin() {
  static char buffer[4096];
  setvbuf(stdout, buffer, _IOFBF, sizeof buffer);
  atexit(at_exit);
  at_quick_exit(at_quick_exit_);
  printf("C's buffered output\n");
}

extern "C" void send_every(int signal, int nanoseconds) {
  sigevent event = {};
  event.sigev_notify = SIGEV_SIGNAL, event.sigev_signo = signal;
  timer_t timer;
  timer_create(CLOCK_MONOTONIC, &event, &timer);
  itimerspec times = {{0, nanoseconds}, {0, nanoseconds}};
  timer_settime(timer, 0, &times, nullptr);
}

// It returns after a while, because torch's own destructors take the GIL.
extern "C" void call_on_a_native_thread(void* function) {
  pthread_t thread;
  pthread_create(&thread, nullptr, call, function);
  usleep(100000);
}
