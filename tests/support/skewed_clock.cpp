// Preloaded, this makes one process see the wall clock SKEW_NS ahead, as on another host.
// libfaketime would do, but with it Python's time.sleep fails.
#include <sys/syscall.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

extern "C" int clock_gettime(clockid_t clock, timespec* time) {
  int status = syscall(SYS_clock_gettime, clock, time);
  if (status == 0 && (clock == CLOCK_REALTIME || clock == CLOCK_REALTIME_COARSE)) {
    long nanoseconds = time->tv_nsec + SKEW_NS;
    time->tv_sec += nanoseconds / 1000000000;
    time->tv_nsec = nanoseconds % 1000000000;
  }
  return status;
}

extern "C" int gettimeofday(timeval* time, void*) {
  timespec now;
  int status = clock_gettime(CLOCK_REALTIME, &now);
  *time = {now.tv_sec, now.tv_nsec / 1000};
  return status;
}
