// The flight recorder's hot path: torch's RecordFunction callbacks, which write to shared memory.
//
// It includes no header of torch or Python, so one binary serves every version of both. native.py
// passes the addresses of torch's functions, and probes the layouts that are assumed here.
// layout.py describes the shared memory for its readers. docs/dev/architecture.md has the design.
//
// The ring's callbacks take no lock and never wait. The exported functions are called with the GIL.

#include <link.h>
#include <pthread.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "../../_device/events.h"

namespace {

uint64_t now() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return uint64_t(time.tv_sec) * 1000000000 + uint64_t(time.tv_nsec);
}

// The shared memory.

enum Kind : uint64_t { END, FUNCTION, BACKWARD, USER, AGENT_SCOPE, SEQUENCE, NAME, TEXT };
enum RingId { OPERATORS, SCOPES };

constexpr uint64_t CHUNKS[] = {6144, 1024};
constexpr uint64_t LAG = 256;  // a chunk or a name that is this many chunks old is used no more
constexpr uint64_t RECORDS = 254;
constexpr uint64_t MARKS = 32768;
constexpr size_t TEXT_BYTES = 7;
constexpr size_t MAX_NAME = (RECORDS - 1) * TEXT_BYTES;

// A record counts only if it is no older than its chunk, so a chunk needs no clearing.
struct Record { uint64_t time, word; };
struct Chunk { uint64_t time, number, tid, unused; Record records[RECORDS]; };
struct Mark { uint64_t time, step; uint32_t tid, operators; };
struct Shared {
  uint64_t next_chunk[2], next_mark;
  char written_by_python[4096 - 24];
  Mark marks[MARKS];
  Chunk chunks[CHUNKS[OPERATORS] + CHUNKS[SCOPES]];
};

Shared* shared;
uint64_t oldest_usable[2];
// By a name's hash: the hash's high 32 bits, and the low 32 of the chunk that last spelled it out.
constexpr uint64_t NAME_SLOTS = 1 << 15;
uint64_t spelled[2][NAME_SLOTS];

struct Writer { Chunk* chunk; uint64_t number, used; };
struct Thread { Writer writers[2]; uint32_t tid; };
thread_local Thread this_thread;

uint32_t tid() {
  if (!this_thread.tid) this_thread.tid = uint32_t(syscall(SYS_gettid));
  return this_thread.tid;
}

void retire_before(RingId ring, uint64_t number) {
  uint64_t seen = load(oldest_usable[ring]);
  while (seen < number && !__atomic_compare_exchange_n(&oldest_usable[ring], &seen, number, true,
                                                       __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE)) {
  }
}

// Makes room for `count` records in this thread's chunk, and returns the time to give them. The
// time is read first: if the thread then sleeps while its chunk is reused, its record is void.
uint64_t reserve(Shared& memory, RingId ring, Writer& writer, uint64_t count) {
  uint64_t time = now();
  if (writer.number >= load(oldest_usable[ring]) && writer.used + count <= RECORDS) return time;
  uint64_t number = __atomic_fetch_add(&memory.next_chunk[ring], 1, __ATOMIC_ACQ_REL);
  if (number > LAG) retire_before(ring, number - LAG);
  Chunk& chunk = memory.chunks[(ring == SCOPES ? CHUNKS[OPERATORS] : 0) + number % CHUNKS[ring]];
  store(chunk.time, time = now());
  store(chunk.tid, uint64_t(tid()));
  store(chunk.number, number);
  writer = {&chunk, number, 0};
  return time;
}

void put(Writer& writer, uint64_t time, uint64_t word) {
  Record& record = writer.chunk->records[writer.used++];
  store(record.word, word);
  store(record.time, time);
}

uint64_t hash(const char* text, size_t length) {
  uint64_t sum = length, word;
  auto mix = [&sum](uint64_t more) {
    sum = (sum ^ more) * 0xff51afd7ed558ccd;
    sum ^= sum >> 32;
  };
  size_t at = 0;
  for (; at + 8 <= length; at += 8) mix((memcpy(&word, text + at, 8), word));
  for (word = 0; at < length; at++) word = word << 8 | uint8_t(text[at]);
  mix(word);
  mix(0);
  return sum;
}

// Returns a name's id. Its text goes into the ring itself, unless a recent chunk has it already.
// So there is no table to fill up, however many names the job makes.
uint64_t name_id(Shared& memory, RingId ring, Writer& writer, const char* text, size_t length) {
  uint64_t sum = hash(text, length), id = sum >> 32;
  uint64_t& slot = spelled[ring][sum % NAME_SLOTS];
  uint64_t known = load(slot);
  if (known >> 32 == id && uint32_t(known - load(oldest_usable[ring])) <= 2 * LAG) return id;
  size_t kept = length < MAX_NAME ? length : MAX_NAME;
  uint64_t time = reserve(memory, ring, writer, 1 + (kept + TEXT_BYTES - 1) / TEXT_BYTES);
  put(writer, time, NAME | uint64_t(kept < length) << 3 | kept << 4 | id << 32);
  for (size_t at = 0; at < kept; at += TEXT_BYTES) {
    uint64_t bytes = 0;
    memcpy(&bytes, text + at, kept - at < TEXT_BYTES ? kept - at : TEXT_BYTES);
    put(writer, time, TEXT | bytes << 8);
  }
  store(slot, id << 32 | uint32_t(writer.number));
  return id;
}

// `key` pairs an end with its begin. Only its bits 3 to 31 are kept.
void begin(RingId ring, Kind kind, const char* name, size_t length, uint64_t key, uint64_t extra) {
  Shared* memory = load(shared);
  if (!memory) return;
  Writer& writer = this_thread.writers[ring];
  uint64_t id = name_id(*memory, ring, writer, name, length);
  uint64_t time = reserve(*memory, ring, writer, extra ? 2 : 1);
  put(writer, time, kind | (key & 0xfffffff8) | id << 32);
  if (extra) put(writer, time, extra);
}

void end(RingId ring, uint64_t key, bool agent_scope) {
  Shared* memory = load(shared);
  if (!memory) return;
  Writer& writer = this_thread.writers[ring];
  uint64_t time = reserve(*memory, ring, writer, 1);
  put(writer, time, END | (key & 0xfffffff8) | uint64_t(agent_scope) << 32);
}

// torch's side.

// Returned as a std::unique_ptr is: any one-pointer type with a destructor has that convention.
struct NoContext {
  void* pointer = nullptr;
  ~NoContext() {}
};
enum Scope : uint8_t { FUNCTION_SCOPE, BACKWARD_SCOPE, USER_SCOPE = 7, SCOPE_COUNT = 10 };
struct Callback {  // at::RecordFunctionCallback
  NoContext (*start)(const char* function);
  void (*end)(const char* function, void* context);
  double probability;
  bool scopes[SCOPE_COUNT], needs[3];
  bool spare[3];  // no padding, so that a flag which a later torch puts here is off
};
struct Entry { Callback callback; bool enabled; uint64_t handle; };
struct Manager { uint64_t version; Entry *begin, *end, *capacity; pthread_mutex_t mutex; };
struct Torch {
  uint64_t (*add_callback)(Callback);
  void (*remove_callback)(uint64_t handle);
  const char* (*name)(const char* function);
  size_t thread_at, scope_at, sequence_at, forward_thread_at;  // offsets in an at::RecordFunction
};

Torch torch;
Manager* manager;
uint64_t handles[2], device_handle;

template <typename T> T field(const char* function, size_t offset) {
  T value;
  memcpy(&value, function + offset, sizeof value);
  return value;
}

// Ties a backward node to its forward operator: a sequence number, and the forward thread's id.
uint64_t sequence_word(const char* function) {
  int64_t number = field<int64_t>(function, torch.sequence_at);
  if (number < 0) return 0;
  uint64_t forward = field<uint64_t>(function, torch.forward_thread_at);
  uint64_t thread = forward ? forward : field<uint64_t>(function, torch.thread_at);
  return SEQUENCE | uint64_t(forward != 0) << 3 | (thread & 0xfffff) << 4 | uint64_t(number) << 24;
}

template <RingId ring> NoContext on_start(const char* function) {
  const char* name = torch.name(function);
  bool backward = field<uint8_t>(function, torch.scope_at) == BACKWARD_SCOPE;
  Kind kind = ring == SCOPES ? USER : backward ? BACKWARD : FUNCTION;
  begin(ring, kind, name, strlen(name), uintptr_t(function), sequence_word(function));
  ring == OPERATORS ? device_on_start(name, function) : device_on_scope_start(name);
  return {};
}

template <RingId ring> void on_end(const char* function, void*) {
  end(ring, uintptr_t(function), false);
  ring == OPERATORS ? device_on_end(function) : device_on_scope_end(torch.name(function));
}

uint64_t add_callback(RingId ring) {
  Callback callback = {on_start<OPERATORS>, on_end<OPERATORS>, 1.0, {}, {}, {}};
  if (ring == SCOPES) callback = {on_start<SCOPES>, on_end<SCOPES>, 1.0, {}, {}, {}};
  for (int scope = 0; scope < SCOPE_COUNT; scope++)
    callback.scopes[scope] = (scope == USER_SCOPE) == (ring == SCOPES);
  return torch.add_callback(callback);
}

// Asks torch's own list: the job may have cleared it, and torch warns of a handle that it lacks.
bool is_registered(uint64_t handle) {
  bool present = false;
  pthread_mutex_lock(&manager->mutex);
  for (Entry* entry = manager->begin; entry != manager->end; entry++)
    present |= entry->handle == handle;
  pthread_mutex_unlock(&manager->mutex);
  return present;
}

void set_callback(RingId ring, bool wanted) {
  bool present = is_registered(handles[ring]);
  if (wanted && !present) handles[ring] = add_callback(ring);
  if (present && !wanted) torch.remove_callback(handles[ring]);
}

void after_sampled_operator(const char* function, void*) {
  bool backward = field<uint8_t>(function, torch.scope_at) == BACKWARD_SCOPE;
  device_after_operator(torch.name(function), backward);
}

// torch draws the sample with a generator of its own, and the other operators cost nothing more.
void sample_operators(double share) {
  if (is_registered(device_handle)) torch.remove_callback(device_handle);
  Callback callback = {nullptr, after_sampled_operator, share, {}, {}, {}};
  callback.scopes[FUNCTION_SCOPE] = callback.scopes[BACKWARD_SCOPE] = true;
  device_set_share(share);
  if (share > 0) device_handle = torch.add_callback(callback);
}

#define READS_ANY_VARIABLE __attribute__((no_sanitize_address))

READS_ANY_VARIABLE uintptr_t length(Manager* list) {
  return uintptr_t(list->end) - uintptr_t(list->begin);
}

// torch exports no name for its list of global callbacks. Among its library's variables, that is
// the one whose version and length both go up by one when a callback is added.
READS_ANY_VARIABLE Manager* find_manager(uintptr_t from, uintptr_t to) {
  Manager* found = nullptr;
  struct { Manager* list; uint64_t version, length; } seen[512];
  size_t count = 0, matches = 0;
  uint64_t first = add_callback(SCOPES);
  for (uintptr_t at = (from + 7) & ~7; at + sizeof(Manager) <= to && count < 512; at += 8) {
    Manager* list = reinterpret_cast<Manager*>(at);
    bool fits = length(list) - 1 < 64 * sizeof(Entry) && length(list) % sizeof(Entry) == 0;
    if (fits && list->begin && list->capacity >= list->end && list->version < UINT32_MAX)
      seen[count++] = {list, list->version, length(list)};
  }
  uint64_t second = add_callback(SCOPES);
  for (size_t index = 0; index < count; index++) {
    Manager* list = seen[index].list;
    if (list->version == seen[index].version + 1 &&
        length(list) == seen[index].length + sizeof(Entry) && list->end[-1].handle == second)
      found = list, matches++;
  }
  torch.remove_callback(first);
  torch.remove_callback(second);
  return matches == 1 ? found : nullptr;
}

// A wheel that patchelf has rewritten has several writable segments.
int search_library(dl_phdr_info* library, size_t, void*) {
  bool is_torch = false;
  for (int pass = 0; pass < 2; pass++) {
    for (int index = 0; index < library->dlpi_phnum && !manager; index++) {
      const ElfW(Phdr)& segment = library->dlpi_phdr[index];
      uintptr_t start = library->dlpi_addr + segment.p_vaddr;
      if (segment.p_type != PT_LOAD) continue;
      is_torch |= uintptr_t(torch.add_callback) - start < segment.p_memsz;
      if (pass && is_torch && segment.p_flags & PF_W)
        manager = find_manager(start, start + segment.p_memsz);
    }
  }
  return is_torch;
}

// Which steps get operators.

constexpr uint64_t ALL_STEPS = uint64_t(1) << 32;
uint64_t step, share, on_since, time_on, scopes_begun;
int held = -1;

// Multiples of the golden ratio spread the chosen steps evenly, keep in step with no period of the
// job's, and make ranks choose the same steps.
bool step_is_chosen() { return step * 0x9e3779b97f4a7c15 >> 32 < share; }

void mark(bool operators, bool is_boundary) {
  if (!shared || (!is_boundary && operators == (on_since != 0))) return;
  set_callback(SCOPES, true);
  set_callback(OPERATORS, operators);
  uint64_t time = now(), index = load(shared->next_mark);
  if (on_since) time_on += time - on_since;
  on_since = operators ? time : 0;
  Mark& written = shared->marks[index % MARKS];
  store(written.time, time);
  store(written.step, step);
  store(written.tid, tid());
  store(written.operators, uint32_t(operators));
  store(shared->next_mark, index + 1);
}

void in_forked_child() {
  store<Shared*>(shared, nullptr);
  this_thread = {};
  device_stop();
  // Each thread locks this briefly after we switch a callback. One that was caught doing so by the
  // fork does not exist here, and the child's first operator would wait for it for ever.
  manager->mutex = PTHREAD_MUTEX_INITIALIZER;
}

}  // namespace

EXPORT size_t ring_size() { return sizeof(Shared); }

// Returns whether torch's list of callbacks was found. Nothing else may be called until it is.
EXPORT bool ring_bind(const Torch* functions) {
  torch = *functions;
  dl_iterate_phdr(search_library, nullptr);
  return manager && pthread_atfork(nullptr, nullptr, in_forked_child) == 0;
}

// `memory` is zeroed, and stays mapped for good. Once for each process.
EXPORT void ring_start(Shared* memory) {
  if (oldest_usable[SCOPES]) memset(spelled, 0, sizeof spelled);  // the parent's
  for (int ring = 0; ring < 2; ring++) memory->next_chunk[ring] = oldest_usable[ring] = 1;
  step = on_since = time_on = 0, share = ALL_STEPS, held = -1;
  store(shared, memory);
  mark(true, true);
}

EXPORT void ring_stop() {
  store<Shared*>(shared, nullptr);
  set_callback(OPERATORS, false);
  set_callback(SCOPES, false);
  device_stop();
  sample_operators(0);
}

// The share of operators after which the device gets an event.
EXPORT void ring_sample_operators(double share) {
  if (shared) sample_operators(share);
}

// Step `number` begins now.
EXPORT void ring_step(uint64_t number) {
  step = number;
  mark(held < 0 ? step_is_chosen() : held, true);
}

// The share of later steps that get operators, in parts of 2^32.
EXPORT void ring_set_share(uint64_t parts) { share = parts; }

// Switches operators until the next step, unless they are held.
EXPORT void ring_switch(bool operators) { mark(held < 0 ? operators : held, false); }

// Holds operators on (1) or off (0) for a capture, or lets go (-1).
EXPORT void ring_hold(int operators) {
  held = operators;
  ring_switch(step_is_chosen());
}

// The nanoseconds for which operators have been on.
EXPORT uint64_t ring_time_on() { return time_on + (on_since ? now() - on_since : 0); }

// Returns a chunk's number such that all later records, and their names, are in it or after it.
EXPORT uint64_t ring_fence(RingId ring) {
  uint64_t number = shared ? load(shared->next_chunk[ring]) : 0;
  retire_before(ring, number);
  return number;
}

// The agent's own scopes, which do not go through torch.
EXPORT void ring_begin(const char* text, int length, int key) {
  scopes_begun++;
  begin(SCOPES, AGENT_SCOPE, text, size_t(length), uint64_t(key) << 3, 0);
}

EXPORT uint64_t ring_scopes_begun() { return scopes_begun; }

EXPORT void ring_end(int key) { end(SCOPES, uint64_t(key) << 3, true); }

// Spans that torch would record as operators if its own profiler were on.
EXPORT void ring_begin_operator(const char* name, int length, int key) {
  if (on_since) begin(OPERATORS, FUNCTION, name, size_t(length), uint64_t(key) << 3, 0);
}

EXPORT void ring_end_operator(int key) { end(OPERATORS, uint64_t(key) << 3, false); }
