// What ring.cpp shares with events.cpp, and what it tells it. Only the last two need the GIL.
#pragma once

#include <stdint.h>

#define EXPORT extern "C" __attribute__((visibility("default")))

template <typename T> T load(const T& from) { return __atomic_load_n(&from, __ATOMIC_ACQUIRE); }
template <typename T> void store(T& to, T value) { __atomic_store_n(&to, value, __ATOMIC_RELEASE); }

void device_after_operator(const char* name, bool in_backward);
void device_on_start(const char* name, const void* call);
void device_on_end(const void* call);
void device_on_scope_start(const char* name);
void device_on_scope_end(const char* name);
void device_set_share(double share);
void device_stop();
