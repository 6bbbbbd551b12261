// Notes the Python stack of a thread that crashes, in the memory of the exit note's file.
//
// It catches no signal of its own accord. It only stands in for a handler that is already there and
// that ends the process, and then jumps to that one. _shared/exit_file.py has the layout.

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace {

constexpr size_t SLOT_BYTES = 16384, CRASHES = 15;

struct Crash {
  uint32_t signal;  // written last
  uint32_t pid, is_child;
  int32_t length;  // negative if the stack could not be read
  uint64_t time;
  char stack[SLOT_BYTES - 24];
};
struct Shared {
  char written_by_python[SLOT_BYTES - 8];
  uint64_t next_crash;
  Crash crashes[CRASHES];
};
struct Python {
  void* (*own_state)();
  void (*dump)(int file, void* state);  // null if this Python does not export it
  // For `walk_stack`.
  int (*line)(const char* frame);
  ssize_t (*length)(const char* text);
  uint32_t (*character)(const char* text, ssize_t index);
  const char* code_type;
  // Offsets in a thread state, in a frame, and in a code object.
  size_t frame_at, code_at, caller_at, file_at, name_at;
};

Python python;
Shared *shared, *parents;
pid_t owner;
Crash crash;  // not on the stack, which may be nearly used up
pid_t crashed;

void put(char letter) {
  if (size_t(crash.length) < sizeof crash.stack) crash.stack[crash.length++] = letter;
}

void put(const char* text) {
  while (*text) put(*text++);
}

void put_number(uint32_t number, uint32_t base, int digits) {
  if (number >= base || digits > 1) put_number(number / base, base, digits - 1);
  put("0123456789abcdef"[number % base]);
}

void put_string(const char* text) {
  for (ssize_t at = 0, length = python.length(text); at < length && at < 500; at++) {
    uint32_t letter = python.character(text, at);
    letter >= ' ' && letter <= '~' ? put(char(letter)) : (put("\\U"), put_number(letter, 16, 8));
  }
}

const char* pointer_at(const void* object, size_t offset) {
  uintptr_t word;
  memcpy(&word, static_cast<const char*>(object) + offset, sizeof word);
  return reinterpret_cast<const char*>(word & ~uintptr_t(3));  // Python 3.14 tags some
}

// What `dump` would write. The frames through which C enters Python have another object in place
// of their code, and an object's second word is its type.
void walk_stack(const void* state) {
  const char* frame = pointer_at(state, python.frame_at);
  for (int depth = 0; frame && depth < 200; depth++, frame = pointer_at(frame, python.caller_at)) {
    const char* code = pointer_at(frame, python.code_at);
    if (!code || pointer_at(code, 8) != python.code_type) continue;
    int line = python.line(frame);
    put("  File \""), put_string(pointer_at(code, python.file_at));
    put("\", line "), put_number(line > 0 ? line : 0, 10, 1);
    put(" in "), put_string(pointer_at(code, python.name_at)), put('\n');
  }
}

// CPython writes only to a descriptor, and the job may have reused any that was opened earlier.
int32_t dump_stack(void* state) {
  int ends[2];
  if (pipe2(ends, O_NONBLOCK | O_CLOEXEC) != 0) return -1;
  python.dump(ends[1], state);
  ssize_t length = read(ends[0], crash.stack, sizeof crash.stack);
  close(ends[0]);
  close(ends[1]);
  return int32_t(length);
}

void publish(Shared* memory, int number, bool is_child) {
  if (!memory) return;
  uint64_t index = __atomic_fetch_add(&memory->next_crash, 1, __ATOMIC_ACQ_REL);
  Crash& slot = memory->crashes[index % CRASHES];
  crash.is_child = is_child;
  memcpy(&slot, &crash, sizeof crash - sizeof crash.stack + (crash.length > 0 ? crash.length : 0));
  __atomic_store_n(&slot.signal, number, __ATOMIC_RELEASE);
}

// Only once: a second signal is the first one passed on, or a fault in reading a damaged stack.
// A forked child also tells its parent's file, as the daemon may not have its own yet.
__attribute__((noinline)) void note(int number) {
  pid_t pid = getpid();
  if (__atomic_exchange_n(&crashed, pid, __ATOMIC_ACQ_REL) == pid) return;
  int error = errno;
  timespec now;
  clock_gettime(CLOCK_REALTIME, &now);
  crash.pid = uint32_t(pid);
  crash.time = uint64_t(now.tv_sec) * 1000000000 + uint64_t(now.tv_nsec);
  crash.length = 0;
  if (void* state = python.own_state()) {
    if (python.dump) crash.length = dump_stack(state);
    if (!python.dump) walk_stack(state);
  }
  publish(shared, number, pid != owner);
  if (pid == owner) publish(parents, number, true);
  errno = error;
}

using Handler = void (*)(int, siginfo_t*, void*);
enum Whose { FAULTHANDLER, TORCH };
Handler originals[2][NSIG];

// Each original has its own stand-in, so one that is saved and later put back, as faulthandler does
// with torch's, still means the same. A single one would then call itself for ever. The call is a
// jump, which leaves no frame of ours in a core dump or a printed C stack.
template <Whose whose> void stand_in(int number, siginfo_t* info, void* context) {
  note(number);
  originals[whose][number](number, info, context);
}

bool is_in_python(Handler handler) {
  Dl_info its, pythons;
  return dladdr(reinterpret_cast<void*>(handler), &its) &&
         dladdr(reinterpret_cast<void*>(python.own_state), &pythons) &&
         its.dli_fbase == pythons.dli_fbase;
}

}  // namespace

// Each of these is called with the GIL held, so Python changes no handler meanwhile.

EXPORT void crash_bind(const Python* given) { python = *given; }

// Maps the file for good, unless its number has become another file's. Returns the address, or null.
EXPORT void* crash_map(int file, uint64_t device, uint64_t inode, int64_t offset) {
  void* memory = mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, offset);
  if (memory == MAP_FAILED) return nullptr;
  struct stat status;
  if (syscall(SYS_fstat, file, &status) != 0 || status.st_dev != device || status.st_ino != inode) {
    munmap(memory, sizeof(Shared));
    return nullptr;
  }
  if (owner != getpid()) parents = shared;
  shared = static_cast<Shared*>(memory);
  owner = getpid();
  return memory;
}

// The mask and the flags stay, and with them the alternate stack. Both originals have SA_NODEFER,
// which the handler behind Python's `signal.signal` lacks.
EXPORT void crash_stand_in(Whose whose, int number) {
  Handler ours = whose == TORCH ? stand_in<TORCH> : stand_in<FAULTHANDLER>;
  struct sigaction action;
  if (sigaction(number, nullptr, &action) != 0 || !(action.sa_flags & SA_NODEFER)) return;
  if (action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN) return;
  Handler& original = originals[whose][number];
  Handler found = action.sa_sigaction;
  bool is_known = original ? found == original : whose == TORCH || is_in_python(found);
  if (!is_known || !(python.dump || python.frame_at)) return;
  original = found;
  action.sa_sigaction = ours;
  sigaction(number, &action, nullptr);
}
