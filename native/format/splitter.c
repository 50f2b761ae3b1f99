#include "format/splitter.h"

#include <limits.h>

#include "base/numbers.h"

static const gs_splitter SPLITTERS[] = {
    {"gpt-2", .llama3_pattern = false},
    {"smollm", .isolates_digits = true},
    {"llama-bpe", .llama3_pattern = true, .longest_number = 3, .whole_words = true, .adds_bos = true},
    {"dbrx", .llama3_pattern = true, .longest_number = 3},
    {"smaug-bpe", .llama3_pattern = true, .longest_number = 3},
    {"qwen2", .llama3_pattern = true, .longest_number = 1},
};

const gs_splitter *gs_find_splitter(gs_text name) {
    for (int i = 0; i < GS_COUNT(SPLITTERS); i++)
        if (gs_text_is(name, SPLITTERS[i].name)) return &SPLITTERS[i];
    return NULL;
}

/* Character classes, as bits. DIGIT is what the digit step isolates: it knows a newer Unicode than NUMBER does. */
enum { LETTER = 1, NUMBER = 2, BLANK = 4, NEWLINE = 8, SYMBOL = 16, DIGIT = 32, SPACE = BLANK | NEWLINE };

/* Each run of one class is its first character << 8 | the class, in order. */
static const uint32_t CLASS_RUNS[] = {
#include "format/unicode_classes.inc"
};

/* The class of the character at *at, which steps past it; 0 at the end of the text. */
static int next_class(gs_text text, size_t *at) {
    if (*at >= text.length) return 0;
    uint32_t character = gs_utf8_next(text, at);
    int low = 0, high = GS_COUNT(CLASS_RUNS);
    while (high - low > 1) {
        int middle = (low + high) / 2;
        if (CLASS_RUNS[middle] >> 8 <= character) low = middle;
        else high = middle;
    }
    return CLASS_RUNS[low] & 0xff;
}

/* Each matcher returns where its match ends, or `at` for none. */

static size_t match_run(gs_text text, size_t at, int classes, int longest) {
    for (size_t next = at; longest-- && (next_class(text, &next) & classes);) at = next;
    return at;
}

/* `prefix_end` is past an optional first character, which counts only if the run follows it. */
static size_t match_prefixed_run(gs_text text, size_t at, size_t prefix_end, int classes) {
    size_t end = match_run(text, prefix_end, classes, INT_MAX);
    return end > prefix_end ? end : at;
}

/* 's|'t|'re|'ve|'m|'ll|'d. Without case, the long s (U+017F) also matches s. */
static size_t match_contraction(gs_text text, size_t at, bool any_case) {
    static const char *const ENDINGS[] = {"s", "t", "re", "ve", "m", "ll", "d"};
    for (int i = 0; text.bytes[at] == '\'' && i < GS_COUNT(ENDINGS); i++) {
        size_t end = at + 1;
        const char *wanted = ENDINGS[i];
        for (; *wanted && end < text.length; wanted++) {
            int32_t found = gs_utf8_next(text, &end);
            if (any_case) found = found == 0x17f ? 's' : found >= 'A' && found <= 'Z' ? found - 'A' + 'a' : found;
            if (found != *wanted) break;
        }
        if (!*wanted) return end;
    }
    return at;
}

/* \s+(?!\S)|\s+, with \s*[\r\n]+ before them if `ends_at_newline`. */
static size_t match_spaces(gs_text text, size_t at, bool ends_at_newline) {
    size_t end = at, last = at, after_newline = at, next = at;
    for (int class; (class = next_class(text, &next)) & SPACE; last = end, end = next)
        if (class & NEWLINE) after_newline = next;
    if (ends_at_newline && after_newline > at) return after_newline;
    return end < text.length && last > at ? last : end;
}

/* contraction| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|spaces */
static size_t match_gpt2(gs_text text, size_t at) {
    size_t end = match_contraction(text, at, false), after_space = at + (text.bytes[at] == ' '), peek = after_space;
    if (end > at) return end;
    int class = next_class(text, &peek) & (LETTER | NUMBER | SYMBOL);
    return class ? match_run(text, after_space, class, INT_MAX) : match_spaces(text, at, false);
}

/* (?i:contraction)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,longest}| ?[^\s\p{L}\p{N}]+[\r\n]*|spaces */
static size_t match_llama3(gs_text text, size_t at, int longest_number) {
    size_t end = match_contraction(text, at, true), second = at;
    int class = next_class(text, &second);
    if (end == at) end = match_prefixed_run(text, at, class & (BLANK | SYMBOL) ? second : at, LETTER);
    if (end == at) end = match_run(text, at, NUMBER, longest_number);
    if (end > at) return end;
    end = match_prefixed_run(text, at, at + (text.bytes[at] == ' '), SYMBOL);
    return end > at ? match_run(text, end, NEWLINE, INT_MAX) : match_spaces(text, at, true);
}

/* One digit, or all up to the next one. */
static size_t match_digit_segment(gs_text text, size_t at) {
    size_t end = at;
    if (next_class(text, &end) & DIGIT) return end;
    for (size_t next = end; end < text.length && !(next_class(text, &next) & DIGIT);) end = next;
    return end;
}

void gs_split(const gs_splitter *splitter, gs_text text, void (*take)(void *state, gs_text word), void *state) {
    for (size_t at = 0; at < text.length;) {
        gs_text segment = {text.bytes, splitter->isolates_digits ? match_digit_segment(text, at) : text.length};
        while (at < segment.length) {
            size_t end = splitter->llama3_pattern ? match_llama3(segment, at, splitter->longest_number)
                                                  : match_gpt2(segment, at);
            take(state, (gs_text){text.bytes + at, end - at});
            at = end;
        }
    }
}
