/* ggsmith-bench: times prompts and generation, with llama-bench's flags, test matrix and field names. */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "apps/continuation.h"
#include "apps/options.h"
#include "ggsmith.h"

enum { MAX_ITEMS = 256, MAX_REPETITIONS = 1000, MAX_TOKENS = 1 << 22 };

typedef struct {
    int count;
    char *texts[MAX_ITEMS];
    int32_t numbers[MAX_ITEMS], largest;
} list;

/* A comma in braces belongs to a pattern's {1,2}. */
static char *find_comma(char *text) {
    text += strcspn(text, ",{");
    while (*text == '{') {
        text++;
        const size_t bound = strspn(text, "0123456789,");
        if (text[bound] == '}') text += bound;
        text += strcspn(text, ",{");
    }
    return *text ? text : NULL;
}

static list split_list(const char *name, const char *text) {
    list items = {0};
    char *rest = strcpy(allocate(strlen(text), 1), text);
    while (true) {
        if (items.count == MAX_ITEMS) die("%s has more than %d values. Give fewer.", name, MAX_ITEMS);
        items.texts[items.count++] = rest;
        char *comma = find_comma(rest);
        if (!comma) return items;
        *comma = 0;
        rest = comma + 1;
    }
}

static list number_list(const char *name, const char *text) {
    list items = split_list(name, text);
    for (int i = 0; i < items.count; i++) {
        items.numbers[i] = parse_integer(name, items.texts[i], 0, MAX_TOKENS);
        if (items.numbers[i] > items.largest) items.largest = items.numbers[i];
    }
    free(items.texts[0]);
    return items;
}

typedef struct {
    const char *path;
    const gs_model *model;
    const adapter_list *adapters;
    gs_placement_options where;
    gs_context_options options;
    gs_context *context;
    const real_prompt *text; /* NULL for random tokens */
    int32_t depth, prompt, generated, repetitions;
    int64_t drafted, accepted; /* in the last repetition */
    double seconds[MAX_REPETITIONS];
} test;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

/* Like llama-bench, this feeds random tokens, and leaves out tokenizing and sampling. Each sequence gets `count`. */
static void feed(const test *t, int32_t count, float *logits) {
    const int32_t vocab_size = gs_model_property(t->model, GS_VOCAB_SIZE), total = count * t->options.sequences;
    gs_input *inputs = allocate(total, sizeof *inputs);
    for (int32_t i = 0; i < total; i++)
        inputs[i] = (gs_input){rand() % vocab_size, i / count, logits && i % count == count - 1};
    require(gs_eval(t->context, inputs, total, logits));
    free(inputs);
}

static void truncate_all(const test *t, int32_t length) {
    for (int32_t i = 0; i < t->options.sequences; i++) require(gs_truncate(t->context, i, length));
}

/* States that cannot go back catch up at the next call, so one more token lets that happen before the clock starts. */
static void return_to_depth(const test *t) {
    truncate_all(t, t->depth);
    if (gs_reused_length(t->context, 0, 0) == t->depth) return;
    truncate_all(t, t->depth - 1);
    feed(t, 1, NULL);
}

/* Returns the seconds that the prompt and `generated` tokens take, from the test's depth. */
static double time_once(const test *t, int32_t generated, float *logits) {
    return_to_depth(t);
    const double start = now();
    feed(t, t->prompt, logits);
    for (int32_t i = 0; i < generated; i++) feed(t, 1, logits);
    return now() - start;
}

static bool generates(const test *t) { return gs_model_property(t->model, GS_PURPOSE) == GS_GENERATES; }

/* Each sequence is a text of so many words. Returns the tokens of one. */
static int32_t embed_words(const test *t, int32_t words) {
    const int32_t count = t->options.sequences;
    char *text = allocate(words, 2);
    for (int32_t i = 0; i < words; i++) memcpy(text + 2 * i, " a", 2);
    gs_string texts[GS_MAX_SEQUENCES];
    gs_text_count counts[GS_MAX_SEQUENCES];
    for (int32_t i = 0; i < count; i++) texts[i] = (gs_string){text, 2 * (size_t)words};
    const int64_t width = gs_model_property(t->model, GS_VECTOR_WIDTH);
    float *results = allocate(count * (width + 1), sizeof *results);
    require(width ? gs_embed(t->context, texts, count, NULL, results, counts)
                  : gs_rerank(t->context, &(gs_string){"a", 1}, texts, count, NULL, results, counts));
    free(results);
    free(text);
    return counts[0].tokens;
}

/* An embedder takes texts, so the time includes tokenizing. The prompt's length becomes that of the nearest text. */
static void run_embedding_test(test *t) {
    const int32_t others = embed_words(t, 1) - 1, words = t->prompt > others ? t->prompt - others : 1;
    embed_words(t, words); /* warms up */
    for (int i = 0; i < t->repetitions; i++) {
        const double start = now();
        t->prompt = embed_words(t, words);
        t->seconds[i] = now() - start;
    }
}

static void run_test(test *t) {
    float *logits = allocate(t->options.sequences * gs_model_property(t->model, GS_VOCAB_SIZE), sizeof *logits);
    time_once(t, t->generated ? 1 : 0, logits); /* warms up */
    for (int i = 0; i < t->repetitions; i++) t->seconds[i] = time_once(t, t->generated, logits);
    free(logits);
}

/* The reply may end early, so its length becomes the test's. */
static void run_text_test(test *t) {
    const int32_t most = t->generated;
    for (int i = -1; i < t->repetitions; i++) { /* the first warms up */
        continuation reply = start_continuation(t->model, t->context, t->text);
        const double start = now();
        t->generated = continue_greedily(&reply, i < 0 ? 1 : most);
        if (i >= 0) t->seconds[i] = now() - start;
        const gs_drafts drafts = end_continuation(&reply);
        t->drafted = drafts.drafted;
        t->accepted = drafts.accepted;
    }
}

typedef struct {
    double mean, deviation;
} statistic;

static double rate(const test *t, int repetition) {
    return (double)t->options.sequences * (t->prompt + t->generated) / t->seconds[repetition];
}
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

static void print_string(const char *before, const char *name, const char *text) {
    printf("%s\"%s\":\"", before, name);
    for (const unsigned char *c = (const unsigned char *)text; *c; c++)
        printf(*c < ' ' || strchr("\"\\", *c) ? "\\u%04x" : "%c", *c);
    putchar('"');
}

static const char *overrides_of(const test *t) {
    return t->where.overrides[strspn(t->where.overrides, "; ")] ? t->where.overrides : "none";
}

static void print_json(const test *t, const char *before, const char *after) {
    fputs(before, stdout);
    print_string("{", "model_filename", t->path);
    printf(",\"model_size\":%" PRId64 ",\"model_n_params\":%" PRId64 ",\"backends\":\"%.*s\",\"variant\":\"%s\"",
           gs_model_property(t->model, GS_WEIGHT_BYTES), gs_model_property(t->model, GS_PARAMETER_COUNT),
           (int)strcspn(gs_context_device(t->context), "0123456789"), gs_context_device(t->context), gs_variant());
    printf(",\"devices\":\"%s\",\"n_gpu_layers\":%d", gs_context_device(t->context), t->where.gpu_layers);
    print_string(",", "tensor_buft_overrides", overrides_of(t));
    printf(",\"type_k\":\"%s\",\"type_v\":\"%s\",\"n_parallel\":%d", t->options.key_type, t->options.value_type,
           t->options.sequences);
    if (t->text) {
        print_string(",", "spec_type", t->options.spec_type);
        printf(",\"draft_n\":%" PRId64 ",\"draft_n_accepted\":%" PRId64, t->drafted, t->accepted);
    }
    printf(",\"n_adapters\":%d", (int)t->adapters->count);
    printf(",\"n_threads\":%d,\"n_prompt\":%d,\"n_gen\":%d,\"n_depth\":%d", t->options.threads, t->prompt, t->generated,
           t->depth);
    print_samples(t, "ns", 0, nanoseconds);
    print_samples(t, "ts", 6, rate);
    printf("}%s", after);
}

static void print_cell(const char *text) {
    putchar(' ');
    for (; *text; text++) printf(*text == '|' ? "\\%c" : "%c", *text);
    printf(" |");
}

static void print_table_row(const test *t, bool is_first, bool shows_placement, bool shows_cache) {
    if (is_first)
        printf("| model | size | variant | threads |%s%s test | t/s |\n| --- | ---: | --- | ---: |%s%s ---: | ---: |\n",
               shows_placement ? " device | ngl | ot |" : "", shows_cache ? " type_k | type_v |" : "",
               shows_placement ? " --- | ---: | --- |" : "", shows_cache ? " --- | --- |" : "");
    putchar('|');
    print_cell(t->path);
    printf(" %.0f MB | %s | %d |", gs_model_property(t->model, GS_WEIGHT_BYTES) / 1e6, gs_variant(),
           t->options.threads);
    if (shows_placement) {
        printf(" %s | %d |", gs_context_device(t->context), t->where.gpu_layers);
        print_cell(overrides_of(t));
    }
    if (shows_cache) printf(" %s | %s |", t->options.key_type, t->options.value_type);
    printf(" %s%d", t->prompt ? "pp" : "tg", t->prompt + t->generated);
    if (t->options.sequences > 1) printf(" x%d", t->options.sequences);
    if (t->depth) printf(" @ d%d", t->depth);
    if (strcmp(t->options.spec_type, "none"))
        printf(", %s: %" PRId64 " of %" PRId64 " accepted", t->options.spec_type, t->accepted, t->drafted);
    printf(" | %.2f ± %.2f |\n", summarize(t, rate).mean, summarize(t, rate).deviation);
}

typedef struct {
    list models, layers, devices, overrides, prompts, generations, depths, threads, key_types, value_types, sequences;
    list spec_types;
    adapter_flags adapters;
    draft_flags drafts;
    const char *prompt_file;
    int32_t repetitions, longest;
    const char *format;
    bool shows_placement, shows_cache;
} settings;

static void read_settings(int argc, char **argv, settings *s) {
    const char *models = NULL, *prompts = NULL, *generations = "128", *depths = NULL, *threads = "0",
               *repetitions = "5", *layers = NULL, *devices = NULL, *overrides = NULL, *key_types = NULL,
               *value_types = NULL, *sequences = NULL, *spec_types = NULL;
    s->format = "md";
    const option options[] = {
        {"-m", "--model", "GGUF files", &models, true},
        {"-p", "--n-prompt", "prompt lengths; 0 is none (default 512)", &prompts, true},
        {"-n", "--n-gen", "tokens to generate; 0 is none (default 128)", &generations, true},
        {"-d", "--n-depth", "tokens already in the context (default 0)", &depths, true},
        {"-t", "--threads", "thread counts (default: one for each usable core)", &threads, true},
        {"-np", "--parallel", "sequences that share each batch; the rate is their total (default 1)", &sequences, true},
        {"-ctk", "--cache-type-k", "the cached keys' types: f16, q8_0 or f32 (default f16)", &key_types, true},
        {"-ctv", "--cache-type-v", "the same for the values", &value_types, true},
        {"-ngl", "--n-gpu-layers", "how many layers a GPU runs (default: all, if there is a GPU)", &layers, true},
        {"-dev", "--device", "such as CUDA0, SYCL0 or CPU (default: the first GPU)", &devices, true},
        {"-ot", "--override-tensor", "PATTERN=BUFFER;... for each run; an empty one has no rules", &overrides, true},
        ADAPTER_OPTIONS(s->adapters),
        {"-f", "--file", "a prompt to continue greedily, in place of random tokens; drafts need one", &s->prompt_file},
        {NULL, "--spec-type", "none, ngram-simple, draft-simple or draft-mtp; + joins two in one run", &spec_types,
         true},
        DRAFT_OPTIONS(s->drafts),
        {"-r", "--repetitions", "default 5", &repetitions},
        {"-o", "--output", "md, json or jsonl (default md)", &s->format},
        {0},
    };
    parse_options(argc, argv,
                  "usage: ggsmith-bench -m GGUF [options]\n\nLists are separated by commas; every combination runs. "
                  "All the adapters apply to each run.",
                  options);
    if (!models) die("give a model with -m. See --help.");
    if (strcmp(s->format, "md") && strcmp(s->format, "json") && strcmp(s->format, "jsonl"))
        die("-o is \"%s\"; give md, json or jsonl.", s->format);
    s->models = split_list("-m", models);
    s->layers = split_list("-ngl", layers ? layers : "auto");
    for (int i = 0; i < s->layers.count; i++) s->layers.numbers[i] = parse_gpu_layers(s->layers.texts[i]);
    s->devices = split_list("-dev", devices ? devices : "auto");
    s->overrides = split_list("-ot", overrides ? overrides : "");
    s->shows_placement = layers || devices || overrides;
    s->key_types = split_list("-ctk", key_types ? key_types : "f16");
    s->value_types = split_list("-ctv", value_types ? value_types : "f16");
    s->shows_cache = key_types || value_types;
    if ((spec_types || s->drafts.model) && !s->prompt_file)
        die("drafts cannot foresee random tokens. Give a file with a prompt, with -f.");
    if (s->prompt_file && (prompts || depths || sequences))
        die("-f times one reply, at the depth of its prompt. Leave out -p, -d and -np.");
    s->spec_types = split_list("--spec-type", spec_types ? spec_types : s->drafts.model ? "draft-simple" : "none");
    s->sequences = number_list("-np", sequences ? sequences : "1");
    s->prompts = number_list("-p", prompts ? prompts : s->prompt_file ? "0" : "512");
    s->generations = number_list("-n", generations);
    s->depths = number_list("-d", depths ? depths : "0");
    s->threads = number_list("-t", threads);
    s->longest = s->prompts.largest > s->generations.largest ? s->prompts.largest : s->generations.largest;
    if (!s->longest) die("-p and -n are both 0, so there is nothing to time. Raise one of them.");
    s->repetitions = parse_integer("-r", repetitions, 1, MAX_REPETITIONS);
}

/* Runs the prompt tests, then the generation tests, and returns how many tests are now done. */
static int run_lengths(settings *s, test *t, int done) {
    for (int i = 0; i < s->prompts.count + s->generations.count; i++) {
        t->prompt = i < s->prompts.count ? s->prompts.numbers[i] : 0;
        t->generated = i < s->prompts.count ? 0 : s->generations.numbers[i - s->prompts.count];
        if (!t->prompt && !(t->generated && generates(t))) continue;
        if (t->text) run_text_test(t);
        else if (generates(t)) run_test(t);
        else run_embedding_test(t);
        if (!done && strcmp(gs_context_device(t->context), "CPU")) s->shows_placement = true;
        if (!strcmp(s->format, "json")) print_json(t, done ? ",\n" : "[\n", "");
        else if (!strcmp(s->format, "jsonl")) print_json(t, "", "\n");
        else print_table_row(t, !done, s->shows_placement, s->shows_cache);
        flush_output();
        done++;
    }
    return done;
}

/* Takes one axis off the number of a combination. The first that is taken varies fastest. */
static int pick(const list *axis, int *combination) {
    const int index = *combination % axis->count;
    *combination /= axis->count;
    return index;
}

/* Each of these sets up one combination, and returns false past the last. */

static bool choose_placement(const settings *s, int combination, test *t) {
    t->where = (gs_placement_options)GS_PLACEMENT_DEFAULTS;
    t->where.overrides = s->overrides.texts[pick(&s->overrides, &combination)];
    t->where.device = s->devices.texts[pick(&s->devices, &combination)];
    t->where.gpu_layers = s->layers.numbers[pick(&s->layers, &combination)];
    return !combination;
}

static bool choose_context(const settings *s, int combination, test *t) {
    t->options = (gs_context_options)GS_CONTEXT_DEFAULTS;
    t->options.spec_type = s->spec_types.texts[pick(&s->spec_types, &combination)];
    take_draft_flags(s->drafts, &t->options);
    if (!strstr(t->options.spec_type, "draft-")) t->options.draft_model = NULL;
    t->depth = s->depths.numbers[pick(&s->depths, &combination)];
    if (t->text) t->depth = t->text->count;
    t->options.sequences = s->sequences.numbers[pick(&s->sequences, &combination)];
    t->options.threads = s->threads.numbers[pick(&s->threads, &combination)];
    t->options.value_type = s->value_types.texts[pick(&s->value_types, &combination)];
    t->options.key_type = s->key_types.texts[pick(&s->key_types, &combination)];
    if (!t->options.threads) t->options.threads = gs_default_threads();
    t->options.length = generates(t) ? t->depth + s->longest : s->prompts.largest;
    return !combination;
}

static gs_placement *place(const test *t) {
    gs_placement *placement = gs_place(t->model, NULL, &t->where);
    require(placement);
    return placement;
}

/* The tests of one depth share the tokens that fill it. */
static int run_model(settings *s, test *t, int done) {
    for (int p = 0; choose_placement(s, p, t); p++) {
        gs_placement *placement = place(t);
        for (int c = 0; choose_context(s, c, t); c++) {
            t->options.placement = placement;
            t->options.adapters = t->adapters->all;
            t->options.adapter_count = t->adapters->count;
            t->context = create_context(t->model, &t->options);
            if (t->depth && !t->text) feed(t, t->depth, NULL);
            done = run_lengths(s, t, done);
            gs_context_free(t->context);
        }
        gs_placement_free(placement);
    }
    return done;
}

/* So that a bad model or setting stops the run before any output. A lone one does that by itself. */
static gs_model *open_checked(const settings *s, const char *path, adapter_list *adapters, real_prompt *text) {
    gs_model *model = open_model(path);
    *adapters = open_adapters(model, s->adapters);
    test t = {.model = model};
    if (s->depths.largest || !s->prompts.largest) require(gs_check_purpose(model, GS_GENERATES));
    if (s->prompt_file) *text = read_prompt(model, s->prompt_file);
    const bool has_several = s->models.count > 1 || choose_placement(s, 1, &t);
    if (has_several && s->shows_placement) {
        for (int p = 0; choose_placement(s, p, &t); p++) gs_placement_free(place(&t));
    }
    for (int c = 0; choose_context(s, c, &t); c++) {
        t.options.length = t.options.threads = 1;
        gs_context_free(create_context(model, &t.options));
    }
    return model;
}

int main(int argc, char **argv) {
    static settings s;
    read_settings(argc, argv, &s);
    gs_model *models[MAX_ITEMS];
    static adapter_list adapters[MAX_ITEMS];
    static real_prompt texts[MAX_ITEMS];
    for (int m = 0; m < s.models.count; m++) models[m] = open_checked(&s, s.models.texts[m], &adapters[m], &texts[m]);
    int done = 0;
    for (int m = 0; m < s.models.count; m++) {
        test t = {s.models.texts[m], models[m], &adapters[m], .text = s.prompt_file ? &texts[m] : NULL,
                  .repetitions = s.repetitions};
        done = run_model(&s, &t, done);
        free(texts[m].tokens);
        close_adapters(&adapters[m]);
        gs_model_close(models[m]);
    }
    if (!strcmp(s.format, "json")) printf("\n]\n");
    flush_output();
}
