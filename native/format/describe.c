/* A GGUF file's header as JSON. */
#include <inttypes.h>
#include <stdlib.h>

#include "base/json.h"
#include "format/gguf.h"
#include "ggsmith.h"

static void write_number(gs_json *json, const gs_entry *entry, size_t index) {
    double value = gs_entry_number(entry, index);
    uint64_t exact = 0; /* a double cannot hold every 64-bit integer */
    if (entry->type == GS_VALUE_U64 || entry->type == GS_VALUE_I64)
        memcpy(&exact, entry->items + index * sizeof exact, sizeof exact);
    if (entry->type == GS_VALUE_U64) gs_json_printf(json, "%" PRIu64, exact);
    else if (entry->type == GS_VALUE_I64) gs_json_printf(json, "%" PRId64, (int64_t)exact);
    else if (entry->type == GS_VALUE_BOOL) gs_json_printf(json, "%s", value ? "true" : "false");
    else gs_json_real(json, value);
}

static void write_entry(gs_json *json, const gs_entry *entry) {
    gs_json_next(json);
    gs_json_string(json, entry->name);
    gs_json_printf(json, ":%s", entry->is_array ? "[" : "");
    const uint8_t *cursor = entry->items;
    for (size_t i = 0; i < entry->count; i++) {
        if (i) gs_json_next(json);
        if (entry->type == GS_VALUE_STRING) gs_json_string(json, gs_next_string(&cursor));
        else write_number(json, entry, i);
    }
    if (entry->is_array) gs_json_printf(json, "]");
}

static void write_tensor(gs_json *json, const gs_gguf *file, const gs_tensor *tensor) {
    gs_json_next(json);
    gs_json_printf(json, "{\"name\":");
    gs_json_string(json, tensor->name);
    gs_json_printf(json, ",\"type\":\"%s\",\"shape\":[", tensor->type_name);
    for (int i = 0; i < tensor->rank; i++) gs_json_printf(json, "%s%" PRIu64, i ? "," : "", tensor->shape[i]);
    gs_json_printf(json, "],\"offset\":%td,\"bytes\":%" PRIu64 "}", tensor->data - file->mapping.bytes, tensor->bytes);
}

static char *describe(const gs_gguf *file) {
    gs_json json = {0};
    gs_json_printf(&json, "{\"version\":%" PRIu32 ",\"bytes\":%zu,\"metadata\":{", file->version, file->mapping.size);
    for (size_t i = 0; i < file->entry_count; i++) write_entry(&json, &file->entries[i]);
    gs_json_printf(&json, "},\"tensors\":[");
    for (size_t i = 0; i < file->tensor_count; i++) write_tensor(&json, file, &file->tensors[i]);
    gs_json_printf(&json, "]}");
    return gs_json_finish(&json);
}

char *gs_describe_file(const char *path) {
    gs_gguf file;
    char *description = gs_gguf_open(&file, path) ? describe(&file) : NULL;
    gs_gguf_close(&file);
    return description;
}

void gs_free(char *description) { free(description); }
