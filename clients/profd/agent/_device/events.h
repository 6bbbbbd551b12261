// What ring.cpp tells events.cpp. Only the last two need the GIL.
#pragma once

#include <stdint.h>

#define EXPORT extern "C" __attribute__((visibility("default")))

void device_after_operator(const char* name, bool in_backward);
void device_on_start(const char* name, const void* call);
void device_on_end(const void* call);
void device_on_scope_start(const char* name);
void device_on_scope_end(const char* name);
void device_set_share(double share);
void device_stop();
