/* ggsmith-run: continues a text. Only the generated text goes to stdout. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "apps/options.h"
#include "ggsmith.h"

typedef struct {
    const char *model, *prompt;
    const char *temperature, *top_k, *top_p, *min_p, *penalty, *last_n; /* NULL unless given */
    int32_t limit;
    adapter_flags adapters;
    gs_placement_options placement;
    gs_context_options context;
    gs_sampling sampling;
} settings;

static void take_sampling_flags(settings *s) {
    if (s->temperature) s->sampling.temperature = parse_real("--temp", s->temperature);
    if (s->top_k) s->sampling.top_k = parse_integer("--top-k", s->top_k, 0, INT32_MAX);
    if (s->top_p) s->sampling.top_p = parse_real("--top-p", s->top_p);
    if (s->min_p) s->sampling.min_p = parse_real("--min-p", s->min_p);
    if (s->penalty) s->sampling.repeat_penalty = parse_real("--repeat-penalty", s->penalty);
    if (s->last_n) s->sampling.repeat_last_n = parse_integer("--repeat-last-n", s->last_n, -1, INT32_MAX);
}

static settings read_settings(int argc, char **argv) {
    settings s = {.placement = GS_PLACEMENT_DEFAULTS, .context = GS_CONTEXT_DEFAULTS, .sampling = GS_SAMPLING_DEFAULTS};
    const char *limit = "-1", *length = "0", *threads = "0", *seed = "-1", *layers = "auto";
    draft_flags drafts = {0};
    const option options[] = {
        {"-m", "--model", "the GGUF file", &s.model},
        {"-p", "--prompt", "the text to continue", &s.prompt},
        {"-n", "--n-predict", "most tokens to generate (default: until the model or the context ends)", &limit},
        {"-c", "--ctx-size", "context length (default: the model's, up to 32768)", &length},
        {"-t", "--threads", "default: one for each usable core", &threads},
        {"-ctk", "--cache-type-k", "the cached keys' type: f16, q8_0 or f32 (default f16)", &s.context.key_type},
        {"-ctv", "--cache-type-v", "the same for the values", &s.context.value_type},
        {"-ngl", "--n-gpu-layers", "how many layers a GPU runs, or all (default: all, if there is a GPU)", &layers},
        {"-dev", "--device", "such as CUDA0, SYCL0 or CPU (default: the first GPU)", &s.placement.device},
        {"-ot", "--override-tensor", "PATTERN=BUFFER;... places tensors, as in exps=CPU", &s.placement.overrides, true},
        ADAPTER_OPTIONS(s.adapters),
        {NULL, "--spec-type", "drafts from ngram-simple, draft-simple or draft-mtp, with commas (default none)",
         &s.context.spec_type, true},
        DRAFT_OPTIONS(drafts),
        {NULL, "--temp", "0 is greedy (default: the file's, or 0.8)", &s.temperature},
        {NULL, "--top-k", "0 is off (default: the file's, or 40)", &s.top_k},
        {NULL, "--top-p", "1 is off (default: the file's, or 0.95)", &s.top_p},
        {NULL, "--min-p", "0 is off (default: the file's, or 0.05)", &s.min_p},
        {NULL, "--repeat-penalty", "1 is off (default: the file's, or 1)", &s.penalty},
        {NULL, "--repeat-last-n", "tokens that the penalty looks at; -1 is all (default: the file's, or 64)",
         &s.last_n},
        {"-s", "--seed", "default: random", &seed},
        {0},
    };
    parse_options(argc, argv, "usage: ggsmith-run -m GGUF -p TEXT [options]", options);
    if (!s.model || !s.prompt) die("give a model with -m and a prompt with -p. See --help.");
    s.limit = parse_integer("-n", limit, -1, INT32_MAX);
    s.context.length = parse_integer("-c", length, 0, INT32_MAX);
    s.context.threads = parse_integer("-t", threads, 0, INT32_MAX);
    take_draft_flags(drafts, &s.context);
    s.placement.gpu_layers = parse_gpu_layers(layers);
    take_sampling_flags(&s); /* so that a bad one is refused before the model is opened */
    int64_t chosen = parse_integer("--seed", seed, -1, INT64_MAX);
    s.sampling.seed = chosen < 0 ? (uint64_t)time(NULL) << 32 ^ (uint64_t)getpid() : (uint64_t)chosen;
    return s;
}

/* Appends tokens to the context, and gets the logits of the last one. */
static void feed(gs_context *context, const int32_t *tokens, int64_t count, float *logits) {
    gs_input *inputs = allocate(count, sizeof *inputs);
    for (int64_t i = 0; i < count; i++) inputs[i] = (gs_input){.token = tokens[i], .wants_logits = i == count - 1};
    require(gs_eval(context, inputs, count, logits));
    free(inputs);
}

static void generate(const gs_model *model, gs_context *context, const settings *s) {
    const int32_t vocab_size = gs_model_property(model, GS_VOCAB_SIZE), context_length = gs_context_length(context);
    const size_t capacity = 4 * strlen(s->prompt) + 2;
    int32_t *tokens = allocate(capacity + context_length, sizeof *tokens);
    float *logits = allocate(vocab_size, sizeof *logits);
    int64_t count =
        gs_tokenize(model, s->prompt, strlen(s->prompt), GS_ADD_SPECIAL | GS_PARSE_SPECIAL, tokens, capacity);
    require(count >= 0);
    if (!count) die("the prompt has no tokens. Give some text with -p.");
    int64_t fed = 0;
    for (int32_t generated = 0; generated != s->limit; generated++) {
        if (generated && count > context_length) {
            fprintf(stderr, "\nwarning: stopped because the context of %d tokens is full. Set a larger one with -c.\n",
                    context_length);
            break;
        }
        feed(context, tokens + fed, count - fed, logits);
        fed = count;
        int32_t token = gs_sample(&s->sampling, logits, vocab_size, tokens, count);
        require(token >= 0);
        tokens[count++] = token;
        if (gs_token_flags(model, token) & GS_TOKEN_END) break;
        size_t length;
        const char *bytes = gs_token_bytes(model, token, &length);
        if (!(gs_token_flags(model, token) & GS_TOKEN_CONTROL)) fwrite(bytes, 1, length, stdout);
        flush_output();
    }
    putchar('\n');
    flush_output();
    free(logits);
    free(tokens);
}

int main(int argc, char **argv) {
    settings s = read_settings(argc, argv);
    gs_model *model = open_model(s.model);
    require(gs_model_sampling(model, &s.sampling));
    take_sampling_flags(&s);
    const adapter_list adapters = open_adapters(model, s.adapters);
    s.context.adapters = adapters.all;
    s.context.adapter_count = adapters.count;
    gs_placement *placement = gs_place(model, NULL, &s.placement);
    require(placement);
    s.context.placement = placement;
    gs_context *context = create_context(model, &s.context);
    close_adapters(&adapters);
    generate(model, context, &s);
    gs_context_free(context);
    gs_placement_free(placement);
    gs_model_close(model);
}
