#include "apps/options.h"

#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "apps/console.h"

void die(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("error: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    exit(EXIT_FAILURE);
}

void require(bool succeeded) {
    if (!succeeded) die("%s", gs_error());
}

gs_model *open_model(const char *path) {
    gs_model *model = gs_model_open(path);
    require(model);
    if (gs_model_warning(model)) fprintf(stderr, "warning: %s\n", gs_model_warning(model));
    return model;
}

gs_context *create_context(const gs_model *model, const gs_context_options *options) {
    static bool has_warned;
    gs_context *context = gs_context_create(model, options);
    require(context);
    if (gs_context_warning(context) && !has_warned) {
        fprintf(stderr, "warning: %s\n", gs_context_warning(context));
        has_warned = true;
    }
    return context;
}

/* Copies the item that starts at `list`, and returns the next one or NULL. A comma in quotes is part of a name. */
static const char *take_item(const char *list, char *item) {
    for (bool is_quoted = false; *list && (is_quoted || *list != ','); list++) {
        if (*list == '"') is_quoted = !is_quoted;
        else *item++ = *list;
    }
    *item = 0;
    return *list ? list + 1 : NULL;
}

static float cut_off_scale(char *item) {
    char *colon = strrchr(item, ':');
    if (!colon) die("--lora-scaled is \"%s\"; give a file and its scale, as in adapter.gguf:0.5.", item);
    *colon = 0;
    return parse_real("the scale of --lora-scaled", colon + 1);
}

static void open_listed(const gs_model *model, const char *list, bool has_scales, adapter_list *adapters) {
    char *item = allocate(strlen(list), 1);
    while (list) {
        if (adapters->count == GS_MAX_ADAPTERS) die("there are more than %d adapters. Give fewer.", GS_MAX_ADAPTERS);
        list = take_item(list, item);
        const float scale = has_scales ? cut_off_scale(item) : 1;
        if (!*item) die("an adapter's name is empty. Give its GGUF file.");
        gs_adapter *adapter = gs_adapter_open(model, item);
        require(adapter);
        adapters->all[adapters->count++] = (gs_scaled_adapter){adapter, scale};
    }
    free(item);
}

adapter_list open_adapters(const gs_model *model, adapter_flags flags) {
    adapter_list adapters = {0};
    if (flags.plain) open_listed(model, flags.plain, false, &adapters);
    if (flags.scaled) open_listed(model, flags.scaled, true, &adapters);
    return adapters;
}

void close_adapters(const adapter_list *adapters) {
    for (size_t i = 0; i < adapters->count; i++) gs_adapter_close((gs_adapter *)adapters->all[i].adapter);
}

void take_draft_flags(draft_flags flags, gs_context_options *options) {
    options->draft_model = flags.model;
    if (flags.longest) options->longest_draft = parse_integer("--spec-draft-n-max", flags.longest, 1, GS_MAX_DRAFT);
    if (flags.shortest) options->shortest_draft = parse_integer("--spec-draft-n-min", flags.shortest, 0, GS_MAX_DRAFT);
}

void *allocate(int64_t count, int64_t item_bytes) {
    void *memory = calloc(count + 1, item_bytes);
    if (!memory) die("out of memory.");
    return memory;
}

FILE *open_to_read(const char *path) { return open_utf8(path); }

void flush_output(void) {
    if (fflush(stdout)) die("cannot write the output: %s.", strerror(errno));
}

static void print_help(const char *usage, const option *options) {
    printf("%s\n\n", usage);
    for (const option *o = options; o->long_name; o++)
        printf("  %4s%s %-19s %s\n", o->short_name ? o->short_name : "", o->short_name ? "," : " ", o->long_name,
               o->help);
}

static const option *find_option(const option *options, const char *word) {
    size_t length = strcspn(word, "=");
    for (const option *o = options; o->long_name; o++)
        if ((o->short_name && !strcmp(word, o->short_name)) ||
            (strlen(o->long_name) == length && !strncmp(word, o->long_name, length)))
            return o;
    die("%s is not an option. See --help.", word);
}

void parse_options(int argc, char **argv, const char *usage, const option *options) {
    uint64_t given = 0;
    use_utf8(&argc, &argv);
    for (int i = 1; i < argc; i++) {
        bool wants_help = !strcmp(argv[i], "-h") || !strcmp(argv[i], "--help");
        if (wants_help || !strcmp(argv[i], "--version")) {
            if (wants_help) print_help(usage, options);
            else printf("ggsmith %s\n", gs_version());
            exit(EXIT_SUCCESS);
        }
        const option *o = find_option(options, argv[i]);
        const char *equals = strchr(argv[i], '=');
        const char *value = equals ? equals + 1 : argv[++i];
        if (!value) die("%s needs a value. See --help.", o->long_name);
        if (o->is_list && (given >> (o - options) & 1)) {
            size_t size = strlen(*o->value) + strlen(value) + 2;
            char *joined = allocate(size, 1);
            snprintf(joined, size, "%s,%s", *o->value, value);
            value = joined;
        }
        *o->value = value;
        given |= UINT64_C(1) << (o - options);
    }
}

int64_t parse_integer(const char *name, const char *text, int64_t lowest, int64_t highest) {
    char *end;
    errno = 0;
    int64_t value = strtoll(text, &end, 10);
    if (end == text || *end || errno || value < lowest || value > highest)
        die("%s is \"%s\"; give a whole number from %" PRId64 " to %" PRId64 ".", name, text, lowest, highest);
    return value;
}

int32_t parse_gpu_layers(const char *text) {
    if (!strcmp(text, "all")) return INT32_MAX;
    if (!strcmp(text, "auto")) return -1;
    return (int32_t)parse_integer("-ngl", text, -1, INT32_MAX);
}

float parse_real(const char *name, const char *text) {
    char *end;
    float value = strtof(text, &end);
    if (end == text || *end) die("%s is \"%s\"; give a number.", name, text);
    return value;
}
