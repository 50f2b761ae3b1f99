/* The rules of -ot: PATTERN=BUFFER, separated by semicolons or commas. */
#pragma once

#include "format/gguf.h"

enum { GS_MAX_RULES = 256 };

typedef struct {
    const char *pattern, *buffer;
} gs_rule;

typedef struct {
    int count;
    gs_rule all[GS_MAX_RULES];
} gs_rules;

/* Empty spans are skipped, and `text` may be NULL. The strings live in the arena. */
bool gs_parse_rules(const char *text, gs_rules *rules, gs_arena *arena);

/* Gives each tensor of each file the first rule that matches its name, or leaves it NULL. A file may be NULL. A rule
 * that matches nothing is a failure. */
bool gs_match_rules(const gs_rules *rules, const gs_gguf *const files[2], const gs_rule **const matches[2]);
