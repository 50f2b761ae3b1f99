/* ggsmith-bench: times prompts and generation, with llama-bench's flags, test matrix and field names. */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "apps/options.h"
#include "ggsmith.h"

enum { MAX_ITEMS = 256, MAX_REPETITIONS = 1000, MAX_TOKENS = 1 << 22 };

typedef struct {
    int count;
    char *texts[MAX_ITEMS];
    int32_t numbers[MAX_ITEMS];
} list;

static list split_list(const char *name, const char *text) {
    list items = {0};
    for (char *rest = strcpy(allocate(strlen(text), 1), text); rest; items.count++) {
        if (items.count == MAX_ITEMS) die("%s has more than %d values. Give fewer.", name, MAX_ITEMS);
        items.texts[items.count] = rest;
        if ((rest = strchr(rest, ','))) *rest++ = 0;
    }
    return items;
}

static list number_list(const char *name, const char *text) {
    list items = split_list(name, text);
    for (int i = 0; i < items.count; i++) items.numbers[i] = parse_integer(name, items.texts[i], 0, MAX_TOKENS);
    free(items.texts[0]);
    return items;
}

typedef struct {
    const char *path;
    const gs_model *model;
    int32_t threads, depth, prompt, generated, repetitions;
    double seconds[MAX_REPETITIONS];
} test;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

/* Like llama-bench, this feeds random tokens, and leaves out tokenizing and sampling. */
static void run_test(test *t) {
    const int32_t vocab_size = gs_model_property(t->model, GS_VOCAB_SIZE), timed = t->prompt + t->generated;
    gs_context_options options = GS_CONTEXT_DEFAULTS;
    options.length = t->depth + timed;
    options.threads = t->threads;
    gs_context *context = gs_context_create(t->model, &options);
    require(context);
    float *logits = allocate(vocab_size, sizeof *logits);
    gs_input *inputs = allocate(options.length, sizeof *inputs);
    for (int32_t i = 0; i < options.length; i++)
        inputs[i] = (gs_input){.token = rand() % vocab_size, .wants_logits = i >= t->depth + t->prompt - !t->generated};
    require(gs_eval(context, inputs, t->depth, logits));
    for (int repetition = -1; repetition < t->repetitions; repetition++) { /* the first one warms up */
        require(gs_truncate(context, 0, t->depth));
        double start = now();
        require(gs_eval(context, inputs + t->depth, t->prompt, logits));
        for (int32_t i = 0; i < t->generated && (repetition >= 0 || !i); i++)
            require(gs_eval(context, inputs + t->depth + i, 1, logits));
        if (repetition >= 0) t->seconds[repetition] = now() - start;
    }
    free(inputs);
    free(logits);
    gs_context_free(context);
}

typedef struct {
    double mean, deviation;
} statistic;

static double rate(const test *t, int repetition) { return (t->prompt + t->generated) / t->seconds[repetition]; }
static double nanoseconds(const test *t, int repetition) { return t->seconds[repetition] * 1e9; }

static statistic summarize(const test *t, double (*sample)(const test *, int)) {
    double mean = 0, squares = 0;
    for (int i = 0; i < t->repetitions; i++) mean += sample(t, i) / t->repetitions;
    for (int i = 0; i < t->repetitions; i++) squares += pow(sample(t, i) - mean, 2);
    return (statistic){mean, t->repetitions > 1 ? sqrt(squares / (t->repetitions - 1)) : 0};
}

static void print_samples(const test *t, const char *unit, int decimals, double (*sample)(const test *, int)) {
    statistic s = summarize(t, sample);
    printf(",\"avg_%s\":%.*f,\"stddev_%s\":%.*f,\"samples_%s\":[", unit, decimals, s.mean, unit, decimals, s.deviation,
           unit);
    for (int i = 0; i < t->repetitions; i++) printf("%s%.*f", i ? "," : "", decimals, sample(t, i));
    printf("]");
}

static void print_json(const test *t, const char *before, const char *after) {
    printf("%s{\"model_filename\":\"", before);
    for (const unsigned char *c = (const unsigned char *)t->path; *c; c++)
        printf(*c < ' ' || strchr("\"\\", *c) ? "\\u%04x" : "%c", *c);
    printf("\",\"model_size\":%" PRId64 ",\"model_n_params\":%" PRId64 ",\"backends\":\"CPU\",\"variant\":\"%s\"",
           gs_model_property(t->model, GS_WEIGHT_BYTES), gs_model_property(t->model, GS_PARAMETER_COUNT), gs_variant());
    printf(",\"n_threads\":%d,\"n_prompt\":%d,\"n_gen\":%d,\"n_depth\":%d", t->threads, t->prompt, t->generated,
           t->depth);
    print_samples(t, "ns", 0, nanoseconds);
    print_samples(t, "ts", 6, rate);
    printf("}%s", after);
}

static void print_table_row(const test *t, bool is_first) {
    if (is_first)
        printf("| model | size | variant | threads | test | t/s |\n| --- | ---: | --- | ---: | ---: | ---: |\n");
    printf("| %s | %.0f MB | %s | %d | %s%d", t->path, gs_model_property(t->model, GS_WEIGHT_BYTES) / 1e6, gs_variant(),
           t->threads, t->prompt ? "pp" : "tg", t->prompt + t->generated);
    if (t->depth) printf(" @ d%d", t->depth);
    printf(" | %.2f ± %.2f |\n", summarize(t, rate).mean, summarize(t, rate).deviation);
}

typedef struct {
    list models, prompts, generations, depths, threads;
    int32_t repetitions;
    const char *format;
} settings;

static void read_settings(int argc, char **argv, settings *s) {
    const char *models = NULL, *prompts = "512", *generations = "128", *depths = "0", *threads = "0",
               *repetitions = "5";
    s->format = "md";
    const option options[] = {
        {"-m", "--model", "GGUF files", &models, true},
        {"-p", "--n-prompt", "prompt lengths; 0 is none (default 512)", &prompts, true},
        {"-n", "--n-gen", "tokens to generate; 0 is none (default 128)", &generations, true},
        {"-d", "--n-depth", "tokens already in the context (default 0)", &depths, true},
        {"-t", "--threads", "thread counts (default: all available)", &threads, true},
        {"-r", "--repetitions", "default 5", &repetitions},
        {"-o", "--output", "md, json or jsonl (default md)", &s->format},
        {0},
    };
    parse_options(argc, argv,
                  "usage: ggsmith-bench -m GGUF [options]\n\nLists are separated by commas; every combination runs.",
                  options);
    if (!models) die("give a model with -m. See --help.");
    if (strcmp(s->format, "md") && strcmp(s->format, "json") && strcmp(s->format, "jsonl"))
        die("-o is \"%s\"; give md, json or jsonl.", s->format);
    s->models = split_list("-m", models);
    s->prompts = number_list("-p", prompts);
    s->generations = number_list("-n", generations);
    s->depths = number_list("-d", depths);
    s->threads = number_list("-t", threads);
    s->repetitions = parse_integer("-r", repetitions, 1, MAX_REPETITIONS);
}

/* Runs the prompt tests, then the generation tests, and returns how many tests are now done. */
static int run_lengths(const settings *s, test *t, int done) {
    for (int i = 0; i < s->prompts.count + s->generations.count; i++) {
        t->prompt = i < s->prompts.count ? s->prompts.numbers[i] : 0;
        t->generated = i < s->prompts.count ? 0 : s->generations.numbers[i - s->prompts.count];
        if (!t->prompt && !t->generated) continue;
        run_test(t);
        if (!strcmp(s->format, "json")) print_json(t, done ? ",\n" : "[\n", "");
        else if (!strcmp(s->format, "jsonl")) print_json(t, "", "\n");
        else print_table_row(t, !done);
        flush_output();
        done++;
    }
    return done;
}

int main(int argc, char **argv) {
    static settings s;
    read_settings(argc, argv, &s);
    gs_model *models[MAX_ITEMS]; /* all are opened first, so that a bad one stops the run before any output */
    for (int m = 0; m < s.models.count; m++) require((models[m] = gs_model_open(s.models.texts[m])));
    int done = 0;
    for (int m = 0; m < s.models.count; m++) {
        for (int i = 0; i < s.threads.count * s.depths.count; i++) {
            int32_t threads = s.threads.numbers[i / s.depths.count];
            test t = {s.models.texts[m], models[m], threads ? threads : gs_default_threads(),
                      s.depths.numbers[i % s.depths.count], .repetitions = s.repetitions};
            done = run_lengths(&s, &t, done);
        }
        gs_model_close(models[m]);
    }
    if (!done) die("-p and -n are both 0, so there is nothing to time. Raise one of them.");
    if (!strcmp(s.format, "json")) printf("\n]\n");
    flush_output();
}
