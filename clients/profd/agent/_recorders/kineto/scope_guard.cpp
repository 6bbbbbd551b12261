// Makes it safe for a scope to be open while one of the agent's Kineto sessions starts or ends.
//
// As a scope closes, Kineto writes to the event that it made when the scope opened, provided that
// any profiler is running. By then that event may have been freed with its session. So Kineto's
// callbacks are called through these, which pass an end on only to the session that saw its start.
// scope_guard.py passes the addresses.

#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <unistd.h>

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace {

// at::ObserverContext, which torch deletes along with the scope. Its virtual table is spelled out,
// or the compiler would assume that it knows every subclass.
struct Context;
struct VirtualTable {
  void (*destroy)(Context*);
  void (*destroy_and_free)(Context*);
};
struct Context { const VirtualTable* table; };

void release(Context* context) { context->table->destroy_and_free(context); }

// Returned as a std::unique_ptr is: any one-pointer type with a destructor has that convention.
struct Owned {
  Context* pointer;
  ~Owned() {}
};

struct Callbacks {  // the first fields of at::RecordFunctionCallback
  Owned (*start)(const void* function);
  void (*end)(const void* function, Context*);
};

Callbacks kineto;
int (*profiler_type)();
int kineto_type;
uint64_t session;
int ends_under_way;

struct OpenScope : Context {
  Context* kinetos;
  uint64_t session;
};

void destroy(Context* scope) { release(static_cast<OpenScope*>(scope)->kinetos); }
constexpr VirtualTable OPEN_SCOPE = {destroy, [](Context* scope) { destroy(scope), free(scope); }};

Owned on_start(const void* function) {
  // Every thread comes here, and Kineto would take the state of another profiler for its own.
  if (profiler_type() != kineto_type) return {nullptr};
  Context* kinetos = kineto.start(function).pointer;
  if (!kinetos) return {nullptr};
  auto* scope = static_cast<OpenScope*>(malloc(sizeof(OpenScope)));
  if (scope) {
    *scope = {{&OPEN_SCOPE}, kinetos, __atomic_load_n(&session, __ATOMIC_SEQ_CST)};
  } else {
    release(kinetos);
  }
  return {scope};
}

void on_end(const void* function, Context* context) {
  auto* scope = static_cast<OpenScope*>(context);
  if (!scope || profiler_type() != kineto_type) return;
  __atomic_add_fetch(&ends_under_way, 1, __ATOMIC_SEQ_CST);
  bool is_current = scope->session == __atomic_load_n(&session, __ATOMIC_SEQ_CST);
  if (is_current) kineto.end(function, scope->kinetos);
  __atomic_sub_fetch(&ends_under_way, 1, __ATOMIC_SEQ_CST);
}

// torch's _RecordFunctionFast opens and closes its scope only while a profiler is running, and
// raises if it then finds the scope in the wrong state. These stand in for its two methods.

using Method = void* (*)(char* self, void* arguments);
struct FastScopes {
  Method enter, exit;
  size_t scope_at;  // the offset of the object's pointer to its open scope
  void* none;
  void (*incref)(void*);
};

FastScopes fast;

void*& scope_of(char* self) { return *reinterpret_cast<void**>(self + fast.scope_at); }

void* fast_enter(char* self, void* arguments) {
  // One that outlived its session is leaked. It may be from a session that was not guarded.
  if (profiler_type()) scope_of(self) = nullptr;
  return fast.enter(self, arguments);
}

void* fast_exit(char* self, void* arguments) {
  if (scope_of(self)) return fast.exit(self, arguments);
  fast.incref(fast.none);
  return fast.none;
}

}  // namespace

EXPORT void scope_guard_bind(int (*type)(), int type_of_kineto) {
  profiler_type = type;
  kineto_type = type_of_kineto;
}

// `enter` and `exit` point into the class's table of methods, which bound methods also read.
EXPORT void scope_guard_fast_scopes(Method* enter, Method* exit, size_t scope_at, void* none,
                                    void (*incref)(void*)) {
  if (*enter == fast_enter) return;
  fast = {*enter, *exit, scope_at, none, incref};
  *enter = fast_enter;
  *exit = fast_exit;
}

EXPORT void scope_guard_wrap(Callbacks* callbacks) {
  kineto = *callbacks;
  *callbacks = {on_start, on_end};
}

// Afterwards no scope writes to the session's events. The wait has a limit, since an exception
// from Kineto or a fork can leave the count too high.
EXPORT void scope_guard_end_session(int wait_ms) {
  __atomic_add_fetch(&session, 1, __ATOMIC_SEQ_CST);
  while (__atomic_load_n(&ends_under_way, __ATOMIC_SEQ_CST) && wait_ms-- > 0) usleep(1000);
}
