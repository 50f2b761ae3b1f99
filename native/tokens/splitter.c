#include "tokens/splitter.h"

#include <limits.h>

#include "base/numbers.h"
#include "tokens/unicode.h"

enum {
    NON_WORD = GS_MARK | GS_SYMBOL | GS_OTHER, /* [^\s\p{L}\p{N}] */
    BEFORE_WORD = NON_WORD | GS_BLANK,         /* [^\r\n\p{L}\p{N}] */
};

static size_t match_some(gs_text text, size_t at, int classes, int longest) {
    for (int count = 0; count < longest; count++) {
        size_t next = at;
        if (!(gs_next_class(text, &next) & classes)) break;
        at = next;
    }
    return at;
}

static size_t match_run(gs_text text, size_t at, int classes) { return match_some(text, at, classes, INT_MAX); }

static size_t match_bytes(gs_text text, size_t at, const char *members) {
    while (at < text.length && text.bytes[at] && strchr(members, text.bytes[at])) at++;
    return at;
}

/* prefix?classes+, where `prefix_end` is past the prefix if there is one. */
static size_t match_prefixed_run(gs_text text, size_t at, size_t prefix_end, int classes) {
    const size_t end = match_run(text, prefix_end, classes);
    return end > prefix_end ? end : match_run(text, at, classes);
}

/* As far as ASCII letters can tell. The long s (U+017F) folds to s. */
static int32_t fold_case(int32_t character) {
    if (character == 0x17f) return 's';
    return character >= 'A' && character <= 'Z' ? character - 'A' + 'a' : character;
}

/* 's|'t|'re|'ve|'m|'ll|'d */
static size_t match_contraction(gs_text text, size_t at, bool any_case) {
    static const char *const ENDINGS[] = {"s", "t", "re", "ve", "m", "ll", "d"};
    if (at >= text.length || text.bytes[at] != '\'') return at;
    for (int i = 0; i < GS_COUNT(ENDINGS); i++) {
        size_t end = at + 1;
        const char *wanted = ENDINGS[i];
        for (; *wanted && end < text.length; wanted++) {
            const int32_t found = gs_utf8_next(text, &end);
            if ((any_case ? fold_case(found) : found) != *wanted) break;
        }
        if (!*wanted) return end;
    }
    return at;
}

/* \s+(?!\S)|\s+, with \s*[\r\n]+ before them if `ends_at_newline`. */
static size_t match_spaces(gs_text text, size_t at, bool ends_at_newline) {
    size_t end = at, last = at, after_newline = at, next = at;
    for (int class = gs_next_class(text, &next); class & GS_SPACE; class = gs_next_class(text, &next)) {
        if (class & GS_NEWLINE) after_newline = next;
        last = end;
        end = next;
    }
    if (ends_at_newline && after_newline > at) return after_newline;
    return end < text.length && last > at ? last : end;
}

/*  ?symbols+[endings]*|\s*[\r\n]+|spaces */
static size_t match_symbols_or_spaces(gs_text text, size_t at, int symbols, const char *endings) {
    const size_t end = match_prefixed_run(text, at, at + (text.bytes[at] == ' '), symbols);
    return end > at ? match_bytes(text, end, endings) : match_spaces(text, at, true);
}

/* contraction| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|spaces */
static size_t gpt2(gs_text text, size_t at) {
    static const int RUNS[] = {GS_LETTER, GS_NUMBER, NON_WORD};
    const size_t contraction_end = match_contraction(text, at, false);
    if (contraction_end > at) return contraction_end;
    const size_t after_space = at + (text.bytes[at] == ' ');
    size_t peek = after_space;
    const int class = gs_next_class(text, &peek);
    for (int i = 0; i < GS_COUNT(RUNS); i++)
        if (class & RUNS[i]) return match_run(text, after_space, RUNS[i]);
    return match_spaces(text, at, false);
}

/* (?i:contraction)|[^\r\n\p{L}\p{N}]?letters+|\p{N}{1,digits}|symbols or spaces */
static size_t match_like_llama3(gs_text text, size_t at, int letters, int digits) {
    size_t end = match_contraction(text, at, true);
    if (end == at) end = match_prefixed_run(text, at, match_some(text, at, BEFORE_WORD, 1), letters);
    if (end == at) end = match_some(text, at, GS_NUMBER, digits);
    return end > at ? end : match_symbols_or_spaces(text, at, NON_WORD & ~letters, "\r\n");
}

static size_t llama3(gs_text text, size_t at) { return match_like_llama3(text, at, GS_LETTER, 3); }
static size_t qwen2(gs_text text, size_t at) { return match_like_llama3(text, at, GS_LETTER, 1); }
static size_t qwen35(gs_text text, size_t at) { return match_like_llama3(text, at, GS_LETTER | GS_MARK, 1); }

/* upper*lower+, where marks and caseless letters count as both. */
static size_t match_ending_in_lower(gs_text text, size_t at) {
    size_t end = at, next = at;
    int class = gs_next_class(text, &next);
    while (class & (GS_UPPER | GS_CASELESS | GS_MARK)) {
        if (!(class & GS_UPPER)) end = next;
        class = gs_next_class(text, &next);
    }
    return class & GS_LOWER ? match_run(text, next, GS_LOWER | GS_CASELESS | GS_MARK) : end;
}

/* [^\r\n\p{L}\p{N}]?upper*lower+|[^\r\n\p{L}\p{N}]?upper+lower*|\p{N}{1,digits}|symbols or spaces */
static size_t match_by_case(gs_text text, size_t at, int digits, bool words_take_contractions) {
    const size_t prefix_end = match_some(text, at, BEFORE_WORD, 1);
    size_t end = match_ending_in_lower(text, prefix_end);
    if (end == prefix_end) end = match_ending_in_lower(text, at);
    if (end == at) end = match_prefixed_run(text, at, prefix_end, GS_UPPER);
    if (end > at) return words_take_contractions ? match_contraction(text, end, true) : end;
    end = match_some(text, at, GS_NUMBER, digits);
    return end > at ? end : match_symbols_or_spaces(text, at, NON_WORD, "\r\n/");
}

static size_t tekken(gs_text text, size_t at) { return match_by_case(text, at, 1, false); }
static size_t gpt4o(gs_text text, size_t at) { return match_by_case(text, at, 3, true); }

static size_t one_digit(gs_text text, size_t at) { return match_some(text, at, GS_DIGIT, 1); }
static size_t three_numbers(gs_text text, size_t at) { return match_some(text, at, GS_NUMBER, 3); }

static size_t han_or_kana(gs_text text, size_t at) {
    for (size_t next = at; next < text.length; at = next) {
        const int32_t character = gs_utf8_next(text, &next);
        if ((character < 0x3040 || character > 0x30ff) && (character < 0x4e00 || character > 0x9fa5)) break;
    }
    return at;
}

static bool is_ascii_letter(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); }

/* [ASCII symbol][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+|symbols or spaces */
static size_t deepseek3(gs_text text, size_t at) {
    size_t end = at + 1;
    if (match_some(text, at, GS_SYMBOL, 1) == end)
        while (end < text.length && is_ascii_letter(text.bytes[end])) end++;
    if (end > at + 1) return end;
    const size_t prefix_end = match_some(text, at, GS_MARK | GS_NUMBER | GS_BLANK | GS_OTHER, 1);
    end = match_prefixed_run(text, at, prefix_end, GS_LETTER | GS_MARK);
    return end > at ? end : match_symbols_or_spaces(text, at, GS_SYMBOL, "\r\n");
}

#define NAMES(...) ((const char *const[]){__VA_ARGS__, NULL})

/* Each name means what it does in llama.cpp. GLM-4 has whole words, as in its own tokenizer. */
static const gs_splitter SPLITTERS[] = {
    {NAMES("gpt-2", "phi-2", "mpt", "olmo", "jais", "trillion", "granite-docling", "gigachat", "a.x-4.0", "mellum",
           "exaone4", "modern-bert", "roberta-bpe", "jina-es", "jina-de", "jina-v1-en"),
     .patterns = {gpt2}},
    {NAMES("jina-v2-es", "jina-v2-de", "jina-v2-code"), .patterns = {gpt2}, .strips_mask = true},
    {NAMES("smollm", "refact", "starcoder", "command-r", "codeshell", "exaone", "minerva-7b"),
     .patterns = {one_digit, gpt2}},
    {NAMES("llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "pixtral", "midm-2.0", "lfm2", "jina-v5-nano"),
     .patterns = {llama3}, .whole_words = true, .adds_bos = true},
    {NAMES("glm4"), .patterns = {llama3}, .whole_words = true},
    {NAMES("dbrx", "smaug-bpe", "chatglm-bpe"), .patterns = {llama3}},
    {NAMES("qwen2", "deepseek-r1-qwen", "megrez", "stablelm2", "hunyuan", "solar-open", "grok-2", "kormo", "f2llmv2",
           "bailingmoe", "bailingmoe2", "llada-moe"),
     .patterns = {qwen2}},
    {NAMES("qwen35"), .patterns = {qwen35}},
    {NAMES("tekken"), .patterns = {tekken}, .whole_words = true, .adds_bos = true},
    {NAMES("gpt-4o", "llama4", "kanana2", "minimax-m2"), .patterns = {gpt4o}},
    {NAMES("deepseek-v3", "hunyuan-dense", "joyai-llm"), .patterns = {three_numbers, han_or_kana, deepseek3}},
};

const gs_splitter *gs_find_splitter(gs_text name) {
    for (int i = 0; i < GS_COUNT(SPLITTERS); i++)
        for (const char *const *known = SPLITTERS[i].names; *known; known++)
            if (gs_text_is(name, *known)) return &SPLITTERS[i];
    return NULL;
}

void gs_split(const gs_pattern *patterns, gs_text text, void (*take)(void *state, gs_text word), void *state) {
    if (!*patterns) {
        if (text.length) take(state, text);
        return;
    }
    size_t gap = 0;
    for (size_t at = 0; at < text.length;) {
        const size_t end = (*patterns)(text, at);
        if (end == at) {
            gs_utf8_next(text, &at);
            continue;
        }
        gs_split(patterns + 1, gs_slice(text, gap, at), take, state);
        gs_split(patterns + 1, gs_slice(text, at, end), take, state);
        gap = at = end;
    }
    gs_split(patterns + 1, gs_slice(text, gap, text.length), take, state);
}
