/* A key that loading has not read may be one that changes the answer. */
#pragma once

#include "format/gguf.h"

/* Fails the file for a key under `prefix` that is known to change the answer. Returns a warning that names the unknown
 * ones, or NULL. It lives as long as the file. */
const char *gs_check_unread_keys(gs_gguf *file, const char *prefix);
