#include "tokens/unicode.h"

#include <stdlib.h>

#include "base/numbers.h"
#include "tokens/unicode_tables.inc"

/* Tables of runs hold each run's first character << 11 | its value, in order. */
static int value_in_runs(const uint32_t *runs, int count, uint32_t character) {
    int low = 0, high = count;
    while (high - low > 1) {
        const int middle = (low + high) / 2;
        if (runs[middle] >> 11 <= character) low = middle;
        else high = middle;
    }
    return runs[low] & 0x7ff;
}

int gs_next_class(gs_text text, size_t *at) {
    return *at < text.length ? value_in_runs(CLASSES, GS_COUNT(CLASSES), gs_utf8_next(text, at)) : 0;
}

enum { CHARACTER = (1 << 21) - 1, ESCAPE = CHARACTER };

/* Hangul syllables are a lead, a vowel and perhaps a tail, by arithmetic. Tail 0 is none. */
enum { SYLLABLE = 0xac00, LEAD = 0x1100, VOWEL = 0x1161, TAIL = 0x11a7, LEADS = 19, VOWELS = 21, TAILS = 28 };

static bool is_syllable(uint32_t character) { return character - SYLLABLE < LEADS * VOWELS * TAILS; }

static int compare_items(const void *a, const void *b) {
    const uint64_t first = *(const uint64_t *)a, second = *(const uint64_t *)b;
    return (first > second) - (first < second);
}

/* Both tables hold three characters of 21 bits in an entry, and are sorted. Gives the first entry from `key` on. */
static uint64_t entry_from(const uint64_t *table, int count, uint64_t key) {
    int low = 0, high = count - 1;
    while (low < high) {
        const int middle = (low + high) / 2;
        if (table[middle] < key) low = middle + 1;
        else high = middle;
    }
    return table[low];
}

/* An item is its combining class << 56 | its place << 21 | the character, so that sorting is stable. Syllables stay
 * whole, since they would only be put together again. */
static size_t decompose(uint32_t character, uint64_t *items, size_t count) {
    const uint64_t entry = entry_from(DECOMPOSITIONS, GS_COUNT(DECOMPOSITIONS), (uint64_t)character << 42);
    if (entry >> 42 == character) {
        count = decompose(entry >> 21 & CHARACTER, items, count);
        return entry & CHARACTER ? decompose(entry & CHARACTER, items, count) : count;
    }
    items[count] = (uint64_t)value_in_runs(COMBINING, GS_COUNT(COMBINING), character) << 56 | count << 21 | character;
    return count + 1;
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
    if (first - LEAD < LEADS && second - VOWEL < VOWELS)
        return SYLLABLE + ((first - LEAD) * VOWELS + second - VOWEL) * TAILS;
    if (is_syllable(first) && (first - SYLLABLE) % TAILS == 0 && second - TAIL - 1 < TAILS - 1)
        return first + second - TAIL;
    const uint64_t pair = (uint64_t)first << 21 | second;
    const uint64_t entry = entry_from(COMPOSITIONS, GS_COUNT(COMPOSITIONS), pair << 21);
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

static char *put_utf8(char *out, uint32_t character) {
    static const uint8_t LEADING[] = {0, 0xc0, 0xe0, 0xf0};
    int extra = (character >= 0x80) + (character >= 0x800) + (character >= 0x10000);
    *out++ = (char)(LEADING[extra] | character >> 6 * extra);
    while (extra--) *out++ = (char)(0x80 | (character >> 6 * extra & 0x3f));
    return out;
}

gs_text gs_to_nfc(gs_text text, uint64_t *work, char *out) {
    size_t count = 0;
    for (size_t at = 0; at < text.length;) count = decompose(gs_utf8_next(text, &at) & CHARACTER, work, count);
    order_marks(work, count);
    count = compose(work, count);
    char *end = out;
    for (size_t i = 0; i < count; i++) {
        if ((work[i] & CHARACTER) == ESCAPE) *end++ = GS_ESCAPE;
        else end = put_utf8(end, work[i] & CHARACTER);
    }
    return (gs_text){out, end - out};
}
