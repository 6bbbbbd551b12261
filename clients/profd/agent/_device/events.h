// What ring.cpp tells events.cpp. Only the first may be called without the GIL.
#pragma once

#include <stdint.h>

#define EXPORT extern "C" __attribute__((visibility("default")))

void device_after_operator(const char* name, bool in_backward);
void device_set_share(double share);
void device_stop();
