#pragma once

#include <stdarg.h>
#include <stdbool.h>

/* Set the message that gs_error() returns, and return false. A subject, such as a path, goes in front. */
__attribute__((format(printf, 1, 2))) bool gs_fail(const char *format, ...);
__attribute__((format(printf, 2, 0))) bool gs_vfail(const char *subject, const char *format, va_list arguments);
