/* The programs' command lines. Unlike the library, this code exits on bad input. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "ggsmith.h"

typedef struct {
    const char *short_name, *long_name; /* the short one may be NULL */
    const char *help;
    const char **value; /* keeps its default unless the option is given */
    bool is_list;       /* giving it again appends, after a comma */
} option;

/* `options` ends with a row of zeros. Answers -h and --version itself. */
void parse_options(int argc, char **argv, const char *usage, const option *options);

int64_t parse_integer(const char *name, const char *text, int64_t lowest, int64_t highest);
int32_t parse_gpu_layers(const char *text);
float parse_real(const char *name, const char *text);

__attribute__((format(printf, 1, 2))) _Noreturn void die(const char *format, ...);

/* Exits with the library's message unless `succeeded`. */
void require(bool succeeded);

/* These also print their warnings. */
gs_model *open_model(const char *path);
gs_context *create_context(const gs_model *model, const gs_context_options *options);

/* What --lora and --lora-scaled say. Either may be NULL. */
typedef struct {
    const char *plain, *scaled;
} adapter_flags;

#define ADAPTER_OPTIONS(flags)                                                                                         \
    {NULL, "--lora", "GGUF,... LoRA adapters to apply", &(flags).plain, true}, {                                       \
        NULL, "--lora-scaled", "GGUF:SCALE,... the same, each with a factor", &(flags).scaled, true                    \
    }

typedef struct {
    gs_scaled_adapter all[GS_MAX_ADAPTERS];
    size_t count;
} adapter_list;

adapter_list open_adapters(const gs_model *model, adapter_flags flags);
void close_adapters(const adapter_list *adapters);

/* Zeroed memory, or an exit. */
void *allocate(int64_t count, int64_t item_bytes);

void flush_output(void);
