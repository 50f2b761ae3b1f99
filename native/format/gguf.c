#include "format/gguf.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/numbers.h"
#include "ggsmith.h"

enum { MAX_ENTRIES = 1 << 16, MAX_TENSORS = 1 << 16, MAX_RANK = 4, MAX_ALIGNMENT = 1 << 20, DEFAULT_ALIGNMENT = 32 };
#define MAX_TENSOR_VALUES (UINT64_C(1) << 48)

/* The fewest bytes that an entry and a tensor's description can take. */
enum { SMALLEST_ENTRY = 13, SMALLEST_TENSOR = 24 };

/* A string's size here is that of its length field. */
static const uint8_t VALUE_BYTES[] = {1, 1, 2, 2, 4, 4, 4, 1, 8, 0, 8, 8, 8};

/* Every type that GGUF defines, so that any file can be inspected and any type refused by name. */
static const struct {
    const char *name;
    int values, bytes;
} TENSOR_TYPES[] = {
    [0] = {"F32", 1, 4},         [1] = {"F16", 1, 2},         [2] = {"Q4_0", 32, 18},      [3] = {"Q4_1", 32, 20},
    [6] = {"Q5_0", 32, 22},      [7] = {"Q5_1", 32, 24},      [8] = {"Q8_0", 32, 34},      [9] = {"Q8_1", 32, 36},
    [10] = {"Q2_K", 256, 84},    [11] = {"Q3_K", 256, 110},   [12] = {"Q4_K", 256, 144},   [13] = {"Q5_K", 256, 176},
    [14] = {"Q6_K", 256, 210},   [15] = {"Q8_K", 256, 292},   [16] = {"IQ2_XXS", 256, 66}, [17] = {"IQ2_XS", 256, 74},
    [18] = {"IQ3_XXS", 256, 98}, [19] = {"IQ1_S", 256, 50},   [20] = {"IQ4_NL", 32, 18},   [21] = {"IQ3_S", 256, 110},
    [22] = {"IQ2_S", 256, 82},   [23] = {"IQ4_XS", 256, 136}, [24] = {"I8", 1, 1},         [25] = {"I16", 1, 2},
    [26] = {"I32", 1, 4},        [27] = {"I64", 1, 8},        [28] = {"F64", 1, 8},        [29] = {"IQ1_M", 256, 56},
    [30] = {"BF16", 1, 2},       [34] = {"TQ1_0", 256, 54},   [35] = {"TQ2_0", 256, 66},   [39] = {"MXFP4", 32, 17},
    [40] = {"NVFP4", 64, 36},    [41] = {"Q1_0", 128, 18},    [42] = {"Q2_0", 64, 18},     [43] = {"F8_E4M3", 1, 1},
};

bool gs_gguf_fail(gs_gguf *file, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    if (!file->failed) gs_vfail(file->path, format, arguments);
    va_end(arguments);
    file->failed = true;
    return false;
}

void *gs_gguf_alloc(gs_gguf *file, size_t count, size_t item_bytes) {
    void *memory = file->failed ? NULL : gs_arena_alloc(&file->arena, count, item_bytes);
    file->failed |= !memory;
    return memory;
}

/* Parsing */

typedef struct {
    gs_gguf *file;
    size_t at;
} parser;

static bool has_room(parser *p, uint64_t count, size_t item_bytes) {
    if (!p->file->failed && count <= (p->file->mapping.size - p->at) / item_bytes) return true;
    return gs_gguf_fail(
        p->file, "truncated or damaged: the header at byte %zu runs past the file's %zu bytes." GS_REMEDY_DAMAGED,
        p->at, p->file->mapping.size);
}

static const uint8_t *take(parser *p, uint64_t count, size_t item_bytes) {
    if (!has_room(p, count, item_bytes)) return NULL;
    const uint8_t *bytes = p->file->mapping.bytes + p->at;
    p->at += count * item_bytes;
    return bytes;
}

static uint64_t take_unsigned(parser *p, size_t size) {
    uint64_t value = 0;
    const uint8_t *bytes = take(p, 1, size);
    if (bytes) memcpy(&value, bytes, size);
    return value;
}

static gs_text take_string(parser *p) {
    uint64_t length = take_unsigned(p, 8);
    const uint8_t *bytes = take(p, length, 1);
    return bytes ? (gs_text){(const char *)bytes, length} : gs_text_of("");
}

static bool take_entry(parser *p, gs_entry *entry) {
    entry->name = take_string(p);
    uint64_t type = take_unsigned(p, 4);
    entry->is_array = type == GS_VALUE_ARRAY;
    if (entry->is_array) type = take_unsigned(p, 4);
    if (type >= sizeof VALUE_BYTES || type == GS_VALUE_ARRAY)
        return gs_gguf_fail(p->file, "key %.*s has the unsupported value type %" PRIu64 "." GS_REMEDY_DAMAGED,
                            GS_SHOW(entry->name), type);
    entry->type = (gs_value_type)type;
    entry->count = entry->is_array ? take_unsigned(p, 8) : 1;
    entry->items = p->file->mapping.bytes + p->at;
    if (type != GS_VALUE_STRING) return take(p, entry->count, VALUE_BYTES[type]);
    for (size_t left = entry->count; left > 0; left--) {
        if (!has_room(p, left, VALUE_BYTES[type])) return false;
        take_string(p);
    }
    return !p->file->failed;
}

static bool bad_tensor(gs_gguf *file, const gs_tensor *tensor, const char *fault) {
    return gs_gguf_fail(file, "tensor %.*s %s." GS_REMEDY_DAMAGED, GS_SHOW(tensor->name), fault);
}

static bool take_tensor(parser *p, gs_tensor *tensor) {
    tensor->name = take_string(p);
    uint64_t rank = take_unsigned(p, 4);
    if (rank > MAX_RANK) return bad_tensor(p->file, tensor, "has more than 4 dimensions");
    tensor->rank = (int)rank;
    tensor->values = 1;
    for (int i = 0; i < MAX_RANK; i++) {
        tensor->shape[i] = i < tensor->rank ? take_unsigned(p, 8) : 1;
        if (!tensor->shape[i] || tensor->shape[i] > MAX_TENSOR_VALUES / tensor->values)
            return bad_tensor(p->file, tensor, "is empty, or past the limit of 2^48 values");
        tensor->values *= tensor->shape[i];
    }
    const uint32_t type = take_unsigned(p, 4);
    tensor->type = type;
    if (type >= GS_COUNT(TENSOR_TYPES) || !TENSOR_TYPES[type].name)
        return gs_gguf_fail(
            p->file,
            "tensor %.*s has the unknown type %" PRIu32
            ", which is newer than this ggsmith, or is a fork's own. Use a file of another type, such as Q4_K_M.",
            GS_SHOW(tensor->name), type);
    if (tensor->shape[0] % TENSOR_TYPES[type].values)
        return bad_tensor(p->file, tensor, "has rows that are not whole blocks");
    tensor->type_name = TENSOR_TYPES[type].name;
    tensor->bytes = tensor->values / TENSOR_TYPES[type].values * TENSOR_TYPES[type].bytes;
    tensor->offset = take_unsigned(p, 8);
    return !p->file->failed;
}

/* Tensors may not overlap, so nothing that is sized by them can outgrow the file many times over. */
static bool place_tensors(gs_gguf *file, size_t header_bytes) {
    size_t alignment = gs_gguf_integer(file, "general.alignment", 8, MAX_ALIGNMENT, DEFAULT_ALIGNMENT);
    if (alignment & (alignment - 1))
        return gs_gguf_fail(file, "general.alignment is %zu, not a power of two." GS_REMEDY_DAMAGED, alignment);
    size_t start = GS_ROUND_UP(header_bytes, alignment), size = file->mapping.size, used = 0;
    for (gs_tensor *tensor = file->tensors; tensor < file->tensors + file->tensor_count; tensor++) {
        if (tensor->offset % alignment) return bad_tensor(file, tensor, "is misaligned");
        if (tensor->offset < used) return bad_tensor(file, tensor, "overlaps an earlier tensor");
        if (tensor->offset > size || start + tensor->offset + tensor->bytes > size)
            return gs_gguf_fail(file, "truncated: tensor %.*s ends past the file's %zu bytes." GS_REMEDY_DAMAGED,
                                GS_SHOW(tensor->name), size);
        used = tensor->offset + tensor->bytes;
        tensor->data = file->mapping.bytes + start + tensor->offset;
    }
    return !file->failed;
}

static int compare_names(const void *a, const void *b) {
    return gs_text_compare(**(const gs_text *const *)a, **(const gs_text *const *)b);
}

/* Entries and tensors start with their name, so a pointer to the name is a pointer to the item. */
static const gs_text **index_by_name(gs_gguf *file, const void *items, size_t count, size_t item_bytes) {
    const gs_text **index = gs_gguf_alloc(file, count, sizeof *index);
    if (!index) return NULL;
    for (size_t i = 0; i < count; i++) index[i] = (const gs_text *)((const char *)items + i * item_bytes);
    qsort(index, count, sizeof *index, compare_names);
    for (size_t i = 1; i < count; i++)
        if (!gs_text_compare(*index[i - 1], *index[i]))
            gs_gguf_fail(file, "%.*s appears twice." GS_REMEDY_DAMAGED, GS_SHOW(*index[i]));
    return index;
}

static const void *find_by_name(const gs_text **index, size_t count, const char *name) {
    const gs_text text = gs_text_of(name), *wanted = &text;
    const gs_text **found = bsearch(&wanted, index, count, sizeof *index, compare_names);
    return found ? *found : NULL;
}

static bool starts_with(const gs_mapping *mapping, const char *prefix) {
    return mapping->size >= strlen(prefix) && !memcmp(mapping->bytes, prefix, strlen(prefix));
}

static bool take_counts(parser *p) {
    gs_gguf *file = p->file;
    if (starts_with(&file->mapping, "version https://git-lfs"))
        return gs_gguf_fail(file, "a Git LFS pointer, not the model. Run `git lfs pull` in its folder.");
    if (!starts_with(&file->mapping, "GGUF"))
        return gs_gguf_fail(file, "not a GGUF file. `ggsmith convert` makes one from a checkpoint.");
    take(p, 4, 1);
    file->version = take_unsigned(p, 4);
    if (file->version && !(file->version & 0xFFFF))
        return gs_gguf_fail(
            file,
            "is big-endian, and only little-endian files are read. Swap a copy's bytes with gguf-convert-endian.");
    if (!p->file->failed && file->version != 2 && file->version != 3)
        return gs_gguf_fail(file, "GGUF version %" PRIu32 "; only versions 2 and 3 are read. %s", file->version,
                            file->version > 3 ? "Use a newer ggsmith."
                                              : "Convert the checkpoint with `ggsmith convert`.");
    file->tensor_count = take_unsigned(p, 8);
    file->entry_count = take_unsigned(p, 8);
    if (file->tensor_count > MAX_TENSORS || file->entry_count > MAX_ENTRIES)
        return gs_gguf_fail(file, "claims %zu tensors and %zu keys; the limits are %d and %d." GS_REMEDY_DAMAGED,
                            file->tensor_count, file->entry_count, MAX_TENSORS, MAX_ENTRIES);
    return has_room(p, file->entry_count * SMALLEST_ENTRY + file->tensor_count * SMALLEST_TENSOR, 1);
}

bool gs_gguf_open(gs_gguf *file, const char *path) {
    *file = (gs_gguf){0};
    char *own_path = gs_gguf_alloc(file, strlen(path) + 1, 1);
    if (!own_path || !gs_map_file(&file->mapping, path)) return false;
    file->path = strcpy(own_path, path);
    parser p = {file, 0};
    if (!take_counts(&p)) return false;
    file->entries = gs_gguf_alloc(file, file->entry_count, sizeof(gs_entry));
    file->tensors = gs_gguf_alloc(file, file->tensor_count, sizeof(gs_tensor));
    if (file->failed) return false;
    for (size_t i = 0; i < file->entry_count; i++)
        if (!take_entry(&p, &file->entries[i])) return false;
    for (size_t i = 0; i < file->tensor_count; i++)
        if (!take_tensor(&p, &file->tensors[i])) return false;
    file->entries_by_name = index_by_name(file, file->entries, file->entry_count, sizeof(gs_entry));
    file->tensors_by_name = index_by_name(file, file->tensors, file->tensor_count, sizeof(gs_tensor));
    return !file->failed && place_tensors(file, p.at);
}

void gs_gguf_close(gs_gguf *file) {
    for (size_t i = 0; i < file->part_count; i++) gs_gguf_close(&file->parts[i]);
    gs_unmap_file(&file->mapping);
    gs_arena_free(&file->arena);
}

/* Split models. Part i of n is NAME-0000i-of-0000n.gguf, and counts itself from 0. Only the first has the model's keys.
 */

enum { ENDING_BYTES = 32 };

static int part_ending(char ending[ENDING_BYTES], int number, int count) {
    return snprintf(ending, ENDING_BYTES, "-%05d-of-%05d.gguf", number + 1, count);
}

static bool open_part(gs_gguf *file, const char *path, int number, int count, int32_t tensors) {
    gs_gguf *part = &file->parts[file->part_count++];
    if (!gs_gguf_open(part, path)) {
        if (part->path) return false; /* it is there but damaged, and has said how */
        return gs_gguf_fail(file, "its part %s cannot be opened. Put all %d parts in one folder.", path, count);
    }
    const bool belongs = gs_gguf_integer(part, "split.no", 0, GS_MAX_PARTS, 0) == number &&
                         gs_gguf_integer(part, "split.count", 0, GS_MAX_PARTS, 0) == count &&
                         gs_gguf_integer(part, "split.tensors.count", 0, MAX_TENSORS, 0) == tensors;
    if (!belongs) return gs_gguf_fail(part, "is not part %d of %s." GS_REMEDY_DAMAGED, number + 1, file->path);
    return true;
}

bool gs_gguf_join_parts(gs_gguf *file) {
    const int count = gs_gguf_integer(file, "split.count", 0, GS_MAX_PARTS, 0);
    if (count < 2) return !file->failed;
    const int32_t tensors = gs_gguf_integer(file, "split.tensors.count", 0, MAX_TENSORS, GS_REQUIRED);
    char ending[ENDING_BYTES];
    const size_t length = strlen(file->path), stem = length - GS_MIN(length, (size_t)part_ending(ending, 0, count));
    if (gs_gguf_integer(file, "split.no", 0, count - 1, GS_REQUIRED) || strcmp(file->path + stem, ending))
        return gs_gguf_fail(file, "is a part of a split model. Give the first, under a name that ends in %s.", ending);
    char *path = gs_gguf_alloc(file, stem + ENDING_BYTES, 1);
    gs_tensor *all = gs_gguf_alloc(file, tensors, sizeof *all);
    file->parts = gs_gguf_alloc(file, count - 1, sizeof *file->parts);
    if (file->failed) return false;
    memcpy(path, file->path, stem);
    size_t found = 0;
    for (int number = 0; number < count; number++) {
        part_ending(path + stem, number, count);
        if (number && !open_part(file, path, number, count, tensors)) return false;
        const gs_gguf *part = number ? &file->parts[number - 1] : file;
        for (size_t i = 0; i < part->tensor_count; i++) {
            if (found < (size_t)tensors) all[found] = part->tensors[i];
            found++;
        }
    }
    if (found != (size_t)tensors)
        return gs_gguf_fail(file, "its parts have %zu of %d tensors." GS_REMEDY_DAMAGED, found, tensors);
    file->tensors = all;
    file->tensor_count = found;
    file->tensors_by_name = index_by_name(file, all, found, sizeof *all);
    return !file->failed;
}

/* Looking up */

const gs_entry *gs_gguf_entry(const gs_gguf *file, const char *key) {
    return find_by_name(file->entries_by_name, file->entry_count, key);
}

const gs_entry *gs_gguf_read(gs_gguf *file, const char *key) {
    const gs_entry *entry = gs_gguf_entry(file, key);
    if (entry) file->entries[entry - file->entries].was_read = true;
    return entry;
}

const gs_tensor *gs_gguf_tensor(const gs_gguf *file, const char *name) {
    return find_by_name(file->tensors_by_name, file->tensor_count, name);
}

double gs_entry_number(const gs_entry *entry, size_t index) {
    union {
        int8_t i8;
        int16_t i16;
        int32_t i32;
        int64_t i64;
        uint64_t u64;
        float f32;
        double f64;
    } item = {.u64 = 0};
    memcpy(&item, entry->items + index * VALUE_BYTES[entry->type], VALUE_BYTES[entry->type]);
    switch (entry->type) {
    case GS_VALUE_I8: return item.i8;
    case GS_VALUE_I16: return item.i16;
    case GS_VALUE_I32: return item.i32;
    case GS_VALUE_I64: return (double)item.i64;
    case GS_VALUE_F32: return item.f32;
    case GS_VALUE_F64: return item.f64;
    default: return (double)item.u64;
    }
}

gs_text gs_next_string(const uint8_t **cursor) {
    uint64_t length;
    memcpy(&length, *cursor, sizeof length);
    gs_text text = {(const char *)*cursor + sizeof length, length};
    *cursor += sizeof length + length;
    return text;
}

static const gs_entry *typed_entry(gs_gguf *file, const char *key, bool is_array, bool is_string, bool required) {
    const gs_entry *entry = gs_gguf_read(file, key);
    if (!entry && required) gs_gguf_fail(file, "the key %s is missing." GS_REMEDY_DAMAGED, key);
    if (!entry || (entry->is_array == is_array && (entry->type == GS_VALUE_STRING) == is_string)) return entry;
    gs_gguf_fail(file, "%s should be %s %s%s." GS_REMEDY_DAMAGED, key, is_array ? "an array of" : "a single",
                 is_string ? "string" : "number", is_array ? "s" : "");
    return NULL;
}

static double number(gs_gguf *file, const char *key, double lowest, double highest, double fallback, bool whole) {
    const gs_entry *entry = typed_entry(file, key, false, false, fallback == GS_REQUIRED);
    if (!entry) return fallback == GS_REQUIRED ? lowest : fallback;
    double value = gs_entry_number(entry, 0);
    if (value >= lowest && value <= highest && (!whole || value == (int32_t)value)) return value;
    const bool is_past_a_limit = whole && value > highest && value == floor(value);
    gs_gguf_fail(file, "%s is %.10g; it must be a %snumber from %.10g to %.10g.%s", key, value, whole ? "whole " : "",
                 lowest, highest,
                 is_past_a_limit
                     ? " Correct it with `ggsmith edit --set`; if it is right, the model needs another engine."
                     : GS_REMEDY_DAMAGED);
    return lowest;
}

int32_t gs_gguf_integer(gs_gguf *file, const char *key, int32_t lowest, int32_t highest, int32_t fallback) {
    return (int32_t)number(file, key, lowest, highest, fallback, true);
}

float gs_gguf_real(gs_gguf *file, const char *key, float lowest, float highest, float fallback) {
    return (float)number(file, key, lowest, highest, fallback, false);
}

gs_text gs_gguf_string(gs_gguf *file, const char *key, const char *fallback) {
    const gs_entry *entry = typed_entry(file, key, false, true, !fallback);
    if (!entry) return gs_text_of(fallback ? fallback : "");
    const uint8_t *cursor = entry->items;
    return gs_next_string(&cursor);
}

const gs_entry *gs_gguf_array(gs_gguf *file, const char *key, bool of_strings, bool required) {
    return typed_entry(file, key, true, of_strings, required);
}
