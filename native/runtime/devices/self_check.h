/* A quick trial of a device, so that a faulty driver or build gives an error and not wrong answers. */
#pragma once

#include "runtime/devices/devices.h"

/* Runs one small layer on the device and on the CPU. Sets the error, which names the step, if they disagree. */
bool gs_check_device(const gs_device *device);
