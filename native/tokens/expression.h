/* Compiles a regular expression, in the part of Oniguruma's syntax that pre-tokenizers use:
 *
 *   a  \t  \n  \r  \.  \u200C                  characters
 *   \s  \S  \d  \w  \p{L}                      classes; expression.c lists the properties
 *   [a-z\s]  [^a-z]  [\p{L}&&[^\p{Han}]]       sets
 *   x?  x*  x+  x{2}  x{2,}  x{1,3}            greedy repeats, and for a set the possessive x?+  x*+  x++
 *   x|y  (x)  (?:x)  (?i:x)  (?=x)  (?!x)  $   of two alternatives the first that leads to a match counts
 */
#pragma once

#include "base/text.h"

enum { GS_MAX_INSTRUCTIONS = 2048, GS_MAX_SETS = 64, GS_MAX_RANGES = 256 };

/* Each goes on to the next instruction, to the one at the distance `argument`, or to one of the two. */
typedef enum {
    GS_TAKE,         /* a character of the set `argument` */
    GS_NEXT_OR_JUMP, /* these two try both, in that order */
    GS_JUMP_OR_NEXT,
    GS_JUMP,
    GS_JUMP_IF_AHEAD, /* these two fail otherwise. What they look for starts with the next, and ends with its own accept
                       */
    GS_JUMP_UNLESS_AHEAD,
    GS_ACCEPT,
} gs_instruction_kind;

typedef struct {
    gs_instruction_kind kind;
    int argument;
} gs_instruction;

typedef struct {
    uint32_t first, last;
} gs_character_range;

/* The characters of some classes or ranges, but for those of the excluded classes; or all others. */
typedef struct {
    gs_text spelling;
    uint32_t classes, excluded;
    int first_range, range_count;
    bool is_negated, ignores_case;
} gs_character_set;

typedef struct {
    gs_instruction instructions[GS_MAX_INSTRUCTIONS];
    gs_character_set sets[GS_MAX_SETS];
    gs_character_range ranges[GS_MAX_RANGES];
    int instruction_count, set_count, range_count;
} gs_expression;

/* The expression starts as zeros. False for other syntax, and past the limits. */
bool gs_compile_expression(gs_expression *expression, gs_text source);
