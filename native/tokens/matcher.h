/* Finds the matches of a regular expression as a backtracking library would, but in linear time.
 *
 * Whether an instruction leads to a match from some place depends only on the text from there on. So a finite automaton
 * first reads the text backwards, and its state at each place says that for every instruction. A second pass then goes
 * forward, and always takes the first alternative that will succeed. Looking ahead costs nothing more. */
#pragma once

#include "format/gguf.h"

typedef struct {
    /* Characters that are in the same sets are one symbol. */
    uint8_t ascii_symbols[0x80];
    uint32_t *symbol_runs; /* as for gs_value_in_runs */
    int run_count, symbol_count;
    uint16_t *earlier; /* [state][symbol] the state before such a character. State 0 is the text's end */
    int16_t **onward;  /* [state][instruction] where that goes on past the character, or else if it accepts or fails */
} gs_matcher;

/* Its memory is the file's. */
bool gs_build_matcher(gs_matcher *matcher, gs_gguf *file, gs_text pattern);

/* Writes the state at each character of valid UTF-8 text, and at its end: there is room for one more than its bytes. */
void gs_find_states(const gs_matcher *matcher, gs_text text, uint16_t *states);

/* Whether a match starts at *at, which then moves to its end. */
bool gs_match(const gs_matcher *matcher, gs_text text, const uint16_t *states, size_t *at);
