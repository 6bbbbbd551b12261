// What ring.cpp tells events.cpp. Only the first three may be called without the GIL.
#pragma once

#include <stdint.h>

#define EXPORT extern "C" __attribute__((visibility("default")))

void device_after_operator(const char* name, bool in_backward);
void device_on_start(const char* name, const void* call);
void device_on_end(const void* call);
void device_set_share(double share);
void device_stop();
