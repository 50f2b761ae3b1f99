#include "tokens/unicode.h"

#include <stdlib.h>

#include "base/numbers.h"
#include "tokens/unicode_tables.inc"

static int find_run(const uint32_t *runs, int count, uint32_t character) {
    int low = 0, high = count;
    while (high - low > 1) {
        const int middle = (low + high) / 2;
        if (runs[middle] >> GS_RUN_BITS <= character) low = middle;
        else high = middle;
    }
    return low;
}

int gs_value_in_runs(const uint32_t *runs, int count, uint32_t character) {
    return runs[find_run(runs, count, character)] & GS_RUN_VALUE;
}

uint32_t gs_class_of_run(uint32_t character, uint32_t *end) {
    const int run = find_run(RUNS, GS_COUNT(RUNS), character);
    *end = run + 1 < GS_COUNT(RUNS) ? RUNS[run + 1] >> GS_RUN_BITS : GS_CHARACTER_COUNT;
    return CLASSES[RUNS[run] & GS_RUN_VALUE];
}

uint32_t gs_next_class(gs_text text, size_t *at) {
    const int32_t character = *at < text.length ? gs_utf8_next(text, at) : -1;
    if (character < 0) return 0;
    return character < 0x80 ? ASCII_CLASSES[character] : CLASSES[gs_value_in_runs(RUNS, GS_COUNT(RUNS), character)];
}

size_t gs_past_spaces(gs_text text, size_t at) {
    size_t next = at;
    while (gs_next_class(text, &next) & GS_SPACE) at = next;
    return at;
}

size_t gs_before_spaces(gs_text text, size_t earliest, size_t at) {
    size_t start = earliest;
    for (size_t next = earliest; next < at;)
        if (!(gs_next_class(text, &next) & GS_SPACE)) start = next;
    return start;
}

#define ZERO_WIDTH_JOINER "\xe2\x80\x8d"

size_t gs_cluster_end(gs_text text, size_t at) {
    if (gs_has_at(text, at, "\r\n")) return at + 2;
    uint32_t base = gs_next_class(text, &at), last = base;
    uint32_t linked = 0; /* the classes that may go on from the base */
    while (at < text.length) {
        size_t next = at;
        const uint32_t class = gs_next_class(text, &next);
        if ((last | class) & GS_CLUSTER_CONTROL) break;
        if (class & GS_CLUSTER_EXTEND) {
            linked &= ~GS_PICTOGRAPH;
            if (gs_has_at(text, at, ZERO_WIDTH_JOINER)) linked |= base & GS_PICTOGRAPH;
            if (class & GS_LINKER) linked |= base & GS_CONSONANT;
        } else if ((last & GS_CLUSTER_PREPEND) || (class & linked)) {
            base = class;
            linked = 0;
        } else {
            break;
        }
        last = class;
        at = next;
    }
    return at;
}

enum { CHARACTER = (1 << 21) - 1, ESCAPE = CHARACTER, MOST_PARTS = 18 };

/* Hangul syllables are a lead, a vowel and perhaps a tail, by arithmetic. Tail 0 is none. */
enum { SYLLABLE = 0xac00, LEAD = 0x1100, VOWEL = 0x1161, TAIL = 0x11a7, LEADS = 19, VOWELS = 21, TAILS = 28 };

static bool is_syllable(uint32_t character) { return character - SYLLABLE < LEADS * VOWELS * TAILS; }

static int compare_items(const void *a, const void *b) {
    const uint64_t first = *(const uint64_t *)a, second = *(const uint64_t *)b;
    return (first > second) - (first < second);
}

/* These tables hold three numbers of 21 bits in an entry, and are sorted. Gives the first entry from `key` on, or the
 * last of all. */
static const uint64_t *entry_from(const uint64_t *table, int count, uint64_t key) {
    int low = 0, high = count - 1;
    while (low < high) {
        const int middle = (low + high) / 2;
        if (table[middle] < key) low = middle + 1;
        else high = middle;
    }
    return table + low;
}

/* An item is its combining class << 56 | its place << 21 | the character, so that sorting is stable. */
static size_t add_item(uint32_t character, uint64_t *items, size_t count) {
    const uint64_t class = character < 0x80 ? 0 : gs_value_in_runs(COMBINING, GS_COUNT(COMBINING), character);
    items[count] = class << 56 | (uint64_t)count << 21 | character;
    return count + 1;
}

static size_t decompose(uint32_t character, uint64_t *items, size_t count) {
    if (character < 0x80) return add_item(character, items, count);
    if (is_syllable(character)) {
        const uint32_t index = character - SYLLABLE;
        count = add_item(LEAD + index / TAILS / VOWELS, items, count);
        count = add_item(VOWEL + index / TAILS % VOWELS, items, count);
        return index % TAILS ? add_item(TAIL + index % TAILS, items, count) : count;
    }
    const uint64_t entry = *entry_from(DECOMPOSITIONS, GS_COUNT(DECOMPOSITIONS), (uint64_t)character << 42);
    if (entry >> 42 != character) return add_item(character, items, count);
    count = decompose(entry >> 21 & CHARACTER, items, count);
    return entry & CHARACTER ? decompose(entry & CHARACTER, items, count) : count;
}

/* COMPATIBLE has an entry for each part: the character, the part's place, and the part. */
static size_t decompose_compatibly(uint32_t character, uint64_t *items, size_t count) {
    const uint64_t *entry = entry_from(COMPATIBLE, GS_COUNT(COMPATIBLE), (uint64_t)character << 42);
    if (*entry >> 42 != character) return decompose(character, items, count);
    for (; entry < COMPATIBLE + GS_COUNT(COMPATIBLE) && *entry >> 42 == character; entry++)
        count = add_item(*entry & CHARACTER, items, count);
    return count;
}

static int combining_class(uint64_t item) { return (int)(item >> 56); }

/* Sorts each run of characters between starters by their classes. */
static void order_marks(uint64_t *items, size_t count) {
    size_t first = 0;
    while (first < count) {
        size_t end = first;
        while (end < count && combining_class(items[end]) != 0) end++;
        if (end - first > 1) qsort(items + first, end - first, sizeof *items, compare_items);
        first = end + 1;
    }
}

/* 0 when the two do not compose. */
static uint32_t composite_of(uint32_t first, uint32_t second) {
    if (second < 0x80) return 0;
    if (first - LEAD < LEADS && second - VOWEL < VOWELS)
        return SYLLABLE + ((first - LEAD) * VOWELS + second - VOWEL) * TAILS;
    if (is_syllable(first) && (first - SYLLABLE) % TAILS == 0 && second - TAIL - 1 < TAILS - 1)
        return first + second - TAIL;
    const uint64_t pair = (uint64_t)first << 21 | second;
    const uint64_t entry = *entry_from(COMPOSITIONS, GS_COUNT(COMPOSITIONS), pair << 21);
    return entry >> 21 == pair ? entry & CHARACTER : 0;
}

/* A character joins the last starter (class 0), unless one between them has its class or a higher one. */
static size_t compose(uint64_t *items, size_t count) {
    uint64_t *starter = NULL, *end = items;
    for (size_t i = 0; i < count; i++) {
        const bool reaches = starter && (starter == end - 1 || combining_class(end[-1]) < combining_class(items[i]));
        const uint32_t composite = reaches ? composite_of(*starter & CHARACTER, items[i] & CHARACTER) : 0;
        if (composite) {
            *starter = composite;
            continue;
        }
        if (combining_class(items[i]) == 0) starter = end;
        *end++ = items[i];
    }
    return end - items;
}

static void append_character(gs_text_buffer *out, uint32_t character) {
    static const uint8_t LEADING[] = {0, 0xc0, 0xe0, 0xf0};
    if (!gs_reserve(out, 4)) return;
    if (character == ESCAPE) {
        out->bytes[out->length++] = GS_ESCAPE;
        return;
    }
    int extra = (character >= 0x80) + (character >= 0x800) + (character >= 0x10000);
    out->bytes[out->length++] = (char)(LEADING[extra] | character >> 6 * extra);
    while (extra--) out->bytes[out->length++] = (char)(0x80 | (character >> 6 * extra & 0x3f));
}

void gs_append_lowercase(gs_text_buffer *out, gs_text text) {
    for (size_t at = 0; at < text.length;) {
        const uint32_t character = gs_utf8_next(text, &at) & CHARACTER;
        if (character < 0x80) {
            append_character(out, character - 'A' < 26 ? character - 'A' + 'a' : character);
            continue;
        }
        const uint64_t entry = *entry_from(LOWERCASE, GS_COUNT(LOWERCASE), (uint64_t)character << 42);
        const bool changes = entry >> 42 == character;
        append_character(out, changes ? entry >> 21 & CHARACTER : character);
        if (changes && (entry & CHARACTER)) append_character(out, entry & CHARACTER);
    }
}

/* No mark moves past an ASCII character and nothing joins one from before, so the text is taken in such pieces. */
void gs_append_normal_form(gs_text_buffer *out, gs_text text, uint32_t form) {
    gs_text_buffer work = {0};
    size_t count = 0;
    for (size_t at = 0; at < text.length && gs_reserve(&work, MOST_PARTS * sizeof(uint64_t));) {
        uint64_t *items = (uint64_t *)work.bytes;
        const uint32_t character = gs_utf8_next(text, &at) & CHARACTER;
        count =
            form & GS_COMPATIBLE ? decompose_compatibly(character, items, count) : decompose(character, items, count);
        if (at == text.length || (uint8_t)text.bytes[at] < 0x80) {
            order_marks(items, count);
            if (form & GS_COMPOSED) count = compose(items, count);
            for (size_t i = 0; i < count; i++) append_character(out, items[i] & CHARACTER);
            count = 0;
        }
        work.length = count * sizeof(uint64_t);
    }
    out->failed |= work.failed;
    free(work.bytes);
}
