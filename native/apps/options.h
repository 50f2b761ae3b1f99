/* The programs' command lines. Unlike the library, this code exits on bad input. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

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

/* The flags for drafts but --spec-type, which is a list of runs in the benchmark. */
typedef struct {
    const char *model, *longest, *shortest;
} draft_flags;

// clang-format off
#define DRAFT_OPTIONS(flags)                                                                                           \
    {"-md", "--model-draft", "the GGUF file of a smaller model that drafts tokens", &(flags).model},                   \
    {NULL, "--spec-draft-model", "the same", &(flags).model},                                                          \
    {NULL, "--spec-draft-n-max", "most tokens in a draft (default: to suit the model)", &(flags).longest},             \
    {NULL, "--spec-draft-n-min", "fewest tokens in a draft, even if they do not pay (default 0)", &(flags).shortest}
// clang-format on

void take_draft_flags(draft_flags flags, gs_context_options *options);

/* Zeroed memory, or an exit. */
void *allocate(int64_t count, int64_t item_bytes);

/* As fopen. */
FILE *open_to_read(const char *path);

void flush_output(void);
