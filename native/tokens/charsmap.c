#include "tokens/charsmap.h"

#include "tokens/unicode.h"

enum { LONGEST_REPLACEMENT = 255, LONGEST_WHOLE_CLUSTER = 5 }; /* in bytes */

/* A node has its byte in bits 0 to 7, and bit 8 if a key ends there. Its children are at its own index ^ its offset ^
 * their bytes. The child of byte 0 has bit 31, and in the others the place of the replacement. */
#define IS_VALUE 0x80000000u
#define ENDS_KEY 0x100u

static uint32_t unit_at(const gs_charsmap *map, size_t index) {
    uint32_t unit = 0;
    if (index < map->unit_count) memcpy(&unit, map->units + 4 * index, 4);
    return unit;
}

static size_t offset_of(uint32_t unit) { return unit >> 10 << (unit & 0x200 ? 8 : 0); }

static bool has_sound_replacements(gs_text replacements) {
    size_t start = 0;
    for (size_t at = 0; at < replacements.length;) {
        const int32_t character = gs_utf8_next(replacements, &at);
        if (character == 0) start = at;
        if (character < 0 || at - start > LONGEST_REPLACEMENT) return false;
    }
    return start == replacements.length;
}

static bool has_sound_values(const gs_charsmap *map) {
    for (size_t i = 0; i < map->unit_count; i++) {
        const uint32_t unit = unit_at(map, i);
        if ((unit & (IS_VALUE | ENDS_KEY)) != ENDS_KEY) continue;
        const size_t place = unit_at(map, i ^ offset_of(unit)) & ~IS_VALUE;
        if (place >= map->replacements.length || gs_continues_character(map->replacements.bytes[place])) return false;
    }
    return true;
}

/* The array's size in bytes comes first, then the array, then the replacements. */
bool gs_load_charsmap(gs_charsmap *map, gs_gguf *file) {
    const gs_entry *entry = gs_gguf_array(file, "tokenizer.ggml.precompiled_charsmap", false, false);
    if (!entry || !entry->count) return !file->failed;
    uint32_t array_bytes = 0;
    if (entry->count >= 4) memcpy(&array_bytes, entry->items, 4);
    const bool has_bytes = entry->type == GS_VALUE_U8 || entry->type == GS_VALUE_I8;
    if (has_bytes && array_bytes && array_bytes % 4 == 0 && array_bytes < entry->count - 4) {
        const gs_text all = {(const char *)entry->items, entry->count};
        *map = (gs_charsmap){entry->items + 4, array_bytes / 4, gs_slice(all, 4 + (size_t)array_bytes, all.length)};
        if (has_sound_replacements(map->replacements) && has_sound_values(map)) return true;
    }
    return gs_gguf_fail(file, "tokenizer.ggml.precompiled_charsmap is cut short or damaged." GS_REMEDY_DAMAGED);
}

/* That of the shortest key with which the text starts, or NULL. */
static const char *find_replacement(const gs_charsmap *map, gs_text text) {
    size_t index = offset_of(unit_at(map, 0));
    for (size_t i = 0; i < text.length && text.bytes[i]; i++) {
        index ^= (uint8_t)text.bytes[i];
        const uint32_t unit = unit_at(map, index);
        if ((unit & (IS_VALUE | 0xff)) != (uint8_t)text.bytes[i]) return NULL;
        index ^= offset_of(unit);
        if (unit & ENDS_KEY) return map->replacements.bytes + (unit_at(map, index) & ~IS_VALUE);
    }
    return NULL;
}

/* As `tokenizers` does it, which is not as SentencePiece does: a short grapheme cluster is replaced as a whole, even by
 * a key that is only its start, and any other character by character. */
void gs_apply_charsmap(const gs_charsmap *map, gs_text text, gs_text_buffer *out) {
    for (size_t at = 0, end; at < text.length; at = end) {
        end = gs_cluster_end(text, at);
        const char *whole = end - at <= LONGEST_WHOLE_CLUSTER ? find_replacement(map, gs_slice(text, at, end)) : NULL;
        if (whole) {
            gs_append(out, gs_text_of(whole));
            continue;
        }
        for (size_t next = at; at < end; at = next) {
            gs_utf8_next(text, &next);
            const char *replacement = find_replacement(map, gs_slice(text, at, next));
            gs_append(out, replacement ? gs_text_of(replacement) : gs_slice(text, at, next));
        }
    }
}
