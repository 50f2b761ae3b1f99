/* Reads a mapped GGUF file. Once it is open, every value and tensor lies inside the file. */
#pragma once

#include "base/memory.h"
#include "base/system.h"
#include "base/text.h"

/* Metadata types, by their numbers in GGUF. */
typedef enum {
    GS_VALUE_U8,
    GS_VALUE_I8,
    GS_VALUE_U16,
    GS_VALUE_I16,
    GS_VALUE_U32,
    GS_VALUE_I32,
    GS_VALUE_F32,
    GS_VALUE_BOOL,
    GS_VALUE_STRING,
    GS_VALUE_ARRAY,
    GS_VALUE_U64,
    GS_VALUE_I64,
    GS_VALUE_F64,
} gs_value_type;

typedef struct {
    gs_text name;
    gs_value_type type; /* of the items, in an array */
    bool is_array;
    bool was_read;        /* by gs_gguf_read, or as a checked value */
    size_t count;         /* 1 unless an array */
    const uint8_t *items; /* unaligned */
} gs_entry;

typedef struct gs_tensor {
    gs_text name;
    uint32_t type; /* any that GGUF defines, not only those that we run */
    const char *type_name;
    int rank;
    uint64_t shape[4]; /* row length first; 1 past the rank */
    uint64_t values, bytes, offset;
    const uint8_t *data;
} gs_tensor;

typedef struct gs_gguf {
    const char *path;
    uint32_t version;
    size_t entry_count, tensor_count;
    gs_entry *entries; /* in file order, like the tensors */
    gs_tensor *tensors;
    const gs_text **entries_by_name, **tensors_by_name;
    bool failed;
    gs_mapping mapping;
    struct gs_gguf *parts; /* the later ones of a split model */
    size_t part_count;
    gs_arena arena; /* also for what is built from the file */
} gs_gguf;

/* Close the file whether or not it opened. */
bool gs_gguf_open(gs_gguf *file, const char *path);
void gs_gguf_close(gs_gguf *file);

/* If the file is the first part of a split model, opens the others and adds their tensors to it. */
bool gs_gguf_join_parts(gs_gguf *file);

/* Reports a fault of the file and returns false. Only the first report counts, so a reader can go on with harmless
 * values and look at `failed` once. */
__attribute__((format(printf, 2, 3))) bool gs_gguf_fail(gs_gguf *file, const char *format, ...);

#define GS_REMEDY_DAMAGED " Download or convert the model again."

/* Memory that lasts until the file is closed. Running out marks the file as failed. */
void *gs_gguf_alloc(gs_gguf *file, size_t count, size_t item_bytes);

/* NULL when absent. */
const gs_entry *gs_gguf_entry(const gs_gguf *file, const char *key);
const gs_tensor *gs_gguf_tensor(const gs_gguf *file, const char *name);

/* As gs_gguf_entry, for a loader that follows the key. */
const gs_entry *gs_gguf_read(gs_gguf *file, const char *key);

/* Item `index` of an entry of numbers or booleans. */
double gs_entry_number(const gs_entry *entry, size_t index);

/* The string at *cursor, which starts as an entry's `items` and moves on to the next. */
gs_text gs_next_string(const uint8_t **cursor);

/* Checked values. An absent key gives the fallback, or fails if that is GS_REQUIRED or NULL. After a failure, the
 * result is `lowest` or an empty text. */
#define GS_REQUIRED INT32_MIN
int32_t gs_gguf_integer(gs_gguf *file, const char *key, int32_t lowest, int32_t highest, int32_t fallback);
float gs_gguf_real(gs_gguf *file, const char *key, float lowest, float highest, float fallback);
gs_text gs_gguf_string(gs_gguf *file, const char *key, const char *fallback);

/* An array of strings, or else of numbers. NULL when absent or wrong; only a wrong or required one is a failure. */
const gs_entry *gs_gguf_array(gs_gguf *file, const char *key, bool of_strings, bool required);
