#include "tokens/splitter.h"

bool gs_load_patterns(gs_patterns *patterns, const gs_splitter *splitter, gs_gguf *file) {
    const gs_entry *own = gs_gguf_array(file, "tokenizer.ggsmith.patterns", true, false);
    if (own && own->count > GS_MAX_PATTERNS)
        return gs_gguf_fail(file, "has more than %d patterns in its pre-tokenizer." GS_REMEDY_DAMAGED, GS_MAX_PATTERNS);
    const uint8_t *cursor = own ? own->items : NULL;
    for (size_t i = 0; own ? i < own->count : i < GS_MAX_PATTERNS && splitter->patterns[i]; i++) {
        const gs_text pattern = own ? gs_next_string(&cursor) : gs_text_of(splitter->patterns[i]);
        if (!gs_build_matcher(&patterns->matchers[patterns->count++], file, pattern)) return false;
    }
    return !file->failed;
}

/* An empty match cuts the text too. */
static void split_from(gs_splitting *s, int level, gs_text text) {
    if (!text.length) return;
    if (level == s->patterns->count) {
        s->take(s->state, text);
        return;
    }
    if (!gs_reserve(&s->work[level], (text.length + 1) * sizeof(uint16_t))) return;
    const gs_matcher *matcher = &s->patterns->matchers[level];
    uint16_t *states = (uint16_t *)s->work[level].bytes;
    gs_find_states(matcher, text, states);
    size_t gap = 0;
    for (size_t at = 0, end = 0; at < text.length; at = end) {
        if (gs_match(matcher, text, states, &end)) {
            split_from(s, level + 1, gs_slice(text, gap, at));
            split_from(s, level + 1, gs_slice(text, at, end));
            gap = end;
        }
        if (end == at) gs_utf8_next(text, &end);
    }
    split_from(s, level + 1, gs_slice(text, gap, text.length));
}

void gs_split(gs_splitting *splitting, gs_text text) { split_from(splitting, 0, text); }
