/* check-api GGUF MMPROJ [DEVICE]: the parts of ggsmith.h that the Python API does not reach, used as a C program would.
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ggsmith.h"

#define CHECK(condition)                                                                                               \
    ((condition) ? (void)0 : exit(printf("line %d: %s (%s)\n", __LINE__, #condition, gs_error()) > 0))
#define REFUSED(call, words) CHECK(!(call) && strstr(gs_error(), words))

enum { SEQUENCES = 3, TOKENS = 9, LENGTH = 12 };

static int32_t vocab_size;

static int32_t token_at(int sequence, int index) { return 10 + 31 * sequence + 7 * index; }

static bool are_close(const float *a, const float *b) {
    float largest = 0, error = 0;
    for (int i = 0; i < vocab_size; i++) {
        largest = fmaxf(largest, fabsf(a[i]));
        error += fabsf(a[i] - b[i]) / vocab_size;
    }
    return largest > 0 && error < 1e-3f * largest;
}

/* Sequences that share a batch get the logits that each gets alone. */
static void check_sequences(gs_context *context, float *together, float *alone) {
    gs_input inputs[SEQUENCES * TOKENS];
    for (int i = 0; i < SEQUENCES * TOKENS; i++)
        inputs[i] = (gs_input){token_at(i % SEQUENCES, i / SEQUENCES), i % SEQUENCES, i / SEQUENCES == TOKENS - 1};
    CHECK(gs_eval(context, inputs, SEQUENCES * TOKENS, together));
    for (int sequence = 0; sequence < SEQUENCES; sequence++) {
        CHECK(gs_truncate(context, 0, 0));
        for (int i = 0; i < TOKENS; i++) CHECK(gs_eval(context, &(gs_input){token_at(sequence, i), 0, true}, 1, alone));
        CHECK(are_close(alone, together + sequence * vocab_size));
        CHECK(!are_close(alone, together + (sequence + 1) % SEQUENCES * vocab_size));
    }
}

/* After refused calls and a step back, sequence 1 repeats its last logits. */
static void check_refusals(gs_context *context, const float *together, float *logits) {
    const gs_input last = {token_at(1, TOKENS - 1), 1, true};
    REFUSED(gs_eval(context, (gs_input[]){{5, 1}, {5, 1}, {5, 1}, {5, 1}}, 4, NULL),
            "13 tokens, but the context holds 12");
    REFUSED(gs_eval(context, (gs_input[]){{5, 1}, {vocab_size, 1}}, 2, NULL), "has no token");
    REFUSED(gs_eval(context, (gs_input[]){{5, 1}, {5, SEQUENCES}}, 2, NULL), "sequence is 3");
    REFUSED(gs_eval(context, &last, 1, NULL), "no buffer");
    REFUSED(gs_truncate(context, 1, TOKENS + 1), "from 0 to 9");
    CHECK(gs_truncate(context, 1, TOKENS - 1) && gs_eval(context, &last, 1, logits));
    CHECK(are_close(logits, together + vocab_size));
}

/* Sequence 0 becomes sequence 1 without its last token, and then gets that token's logits. */
static void check_copies(gs_context *context, const float *together, float *logits) {
    REFUSED(gs_copy_sequence(context, SEQUENCES, 0, 0), "sequence to copy is 3");
    REFUSED(gs_copy_sequence(context, 1, -1, 0), "sequence to replace is -1");
    REFUSED(gs_copy_sequence(context, 1, 0, TOKENS + 1), "from 0 to 9");
    CHECK(gs_copy_sequence(context, 1, 1, TOKENS) && gs_copy_sequence(context, 1, 0, TOKENS - 1));
    CHECK(gs_eval(context, &(gs_input){token_at(1, TOKENS - 1), 0, true}, 1, logits));
    CHECK(are_close(logits, together + vocab_size));
}

/* With M-RoPE a picture takes fewer positions than tokens. Each sequence keeps its own, through a step back too. */
static void check_pictures(gs_context *context, const gs_projector *projector, float *want, float *logits) {
    static const uint8_t RGB[56][84][3] = {{{255, 9, 70}}};
    gs_prompt prompt = GS_PROMPT_DEFAULTS;
    prompt.text = GS_MEDIA_MARKER "a";
    prompt.length = strlen(prompt.text);
    REFUSED(gs_eval_prompt(context, projector, 0, &prompt, 0, NULL), "1 image markers, but the number of images is 0");
    prompt.images = &(gs_bitmap){84, 56, **RGB};
    prompt.image_count = 1;
    gs_image_shape shape;
    REFUSED(gs_measure_image(projector, 0, 56, &shape), "0 x 56");
    CHECK(gs_measure_image(projector, 84, 56, &shape) && shape.tokens == 6 && shape.columns == 3 && shape.rows == 2);
    int32_t ids[9];
    REFUSED(gs_tokenize_prompt(projector, &prompt, ids, 8) >= 0, "room for 8");
    CHECK(gs_tokenize_prompt(projector, &prompt, ids, 9) == 9 && ids[6] == GS_IMAGE_TOKEN);
    CHECK(gs_truncate(context, 2, 0) && gs_eval_prompt(context, projector, 2, &prompt, 1, want));
    REFUSED(gs_eval_prompt(context, projector, 2, &prompt, 1, logits), "context holds 12");
    CHECK(gs_truncate(context, 0, 0) && gs_truncate(context, 2, 7));
    CHECK(gs_eval(context, (gs_input[]){{ids[7], 2}, {5, 0}, {ids[8], 2, true}}, 3, logits) && are_close(logits, want));

    /* The same in steps, with a copy of the sequence in the middle of the picture. */
    gs_views *views = gs_views_create(projector, prompt.images);
    CHECK(views && gs_copy_sequence(context, 2, 0, 1));
    REFUSED(gs_eval_views(context, views, 0, 6, 7, NULL) >= 0, "from 0 to 5");
    REFUSED(gs_eval_views(context, views, 0, 2, 2, NULL) >= 0, "from 3 to 6");
    CHECK(gs_eval_views(context, views, 0, 0, 4, NULL) == 4 && gs_copy_sequence(context, 0, 1, 5));
    CHECK(gs_eval_views(context, views, 1, 4, 6, logits) == 6 && !are_close(logits, want));
    CHECK(gs_eval(context, (gs_input[]){{ids[7], 1}, {ids[8], 1, true}}, 2, logits) && are_close(logits, want));
    gs_views_free(views);
}

/* Any struct, as a program with another header would pass it. */
typedef union {
    size_t size;
    gs_context_options context;
    gs_placement_options placement;
    gs_prompt prompt;
    gs_sampling sampling;
    unsigned char bytes[128];
} any_options;

typedef enum { CONTEXT, PLACEMENT, PROMPT, SAMPLING, STRUCTS } struct_kind;

static bool is_accepted(struct_kind kind, const any_options *options, const gs_model *model,
                        const gs_projector *projector) {
    if (kind == PROMPT) return gs_tokenize_prompt(projector, &options->prompt, NULL, 0) >= 0;
    if (kind == SAMPLING) return gs_sample(&options->sampling, (float[]){0, 99}, 2, NULL, 0) == 1;
    gs_context *context = kind == CONTEXT ? gs_context_create(model, &options->context) : NULL;
    gs_placement *placement = kind == PLACEMENT ? gs_place(model, NULL, &options->placement) : NULL;
    const bool accepted = placement || (context && gs_context_length(context) == LENGTH);
    gs_context_free(context);
    gs_placement_free(placement);
    return accepted;
}

/* An older header gives a shorter struct, and what follows it is not read. A newer one gives a longer struct. */
static void check_that_options_can_grow(const gs_model *model, const gs_projector *projector) {
    const size_t older_sizes[] = {offsetof(gs_context_options, placement), offsetof(gs_placement_options, device),
                                  offsetof(gs_prompt, images), offsetof(gs_sampling, top_p)};
    any_options all[] = {{.context = GS_CONTEXT_DEFAULTS},
                         {.placement = GS_PLACEMENT_DEFAULTS},
                         {.prompt = GS_PROMPT_DEFAULTS},
                         {.sampling = GS_SAMPLING_DEFAULTS}};
    all[CONTEXT].context.length = LENGTH;
    all[PLACEMENT].placement.gpu_layers = 0;
    for (struct_kind kind = 0; kind < STRUCTS; kind++) {
        any_options *options = &all[kind];
        memset(options->bytes + options->size, 0, 8);
        options->size += 8;
        CHECK(is_accepted(kind, options, model, projector));
        options->bytes[options->size - 1] = 1;
        REFUSED(is_accepted(kind, options, model, projector), "newer than this library's");
        options->size = older_sizes[kind];
        memset(options->bytes + options->size, 0xff, sizeof *options - options->size);
        CHECK(is_accepted(kind, options, model, projector));
        options->size = 0;
        REFUSED(is_accepted(kind, options, model, projector), "_DEFAULTS");
    }
}

/* Without the field, a context does not use the placement. */
static void check_older_options(const gs_model *model, gs_context_options options) {
    options.size = offsetof(gs_context_options, placement);
    gs_context *context = gs_context_create(model, &options);
    CHECK(context && gs_context_length(context) == LENGTH && !strcmp(gs_context_device(context), "CPU"));
    gs_context_free(context);
}

int main(int argc, char **argv) {
    gs_model *model = argc >= 3 ? gs_model_open(argv[1]) : NULL;
    gs_projector *projector = model ? gs_projector_open(model, argv[2]) : NULL;
    CHECK(projector);
    vocab_size = gs_model_property(model, GS_VOCAB_SIZE);
    REFUSED(gs_context_create(model, &(gs_context_options){0}), "GS_CONTEXT_DEFAULTS");
    int32_t ids[2];
    REFUSED(gs_tokenize(model, "a b c d e", 9, 0, ids, 2) >= 0, "room for 2");
    REFUSED(gs_tokenize(model, "a\xff", 2, 0, ids, 2) >= 0, "not UTF-8 at byte 1");
    REFUSED(gs_quantize(0, ids, 2, 12, ids), "whole blocks of 256");
    REFUSED(gs_quantize(0, ids, 2, 999, ids), "type 999");

    gs_context_options options = GS_CONTEXT_DEFAULTS;
    options.sequences = SEQUENCES;
    options.length = LENGTH;
    gs_placement_options where = GS_PLACEMENT_DEFAULTS;
    where.device = argc > 3 ? argv[3] : "CPU";
    REFUSED(gs_place(model, projector, &(gs_placement_options){0}), "GS_PLACEMENT_DEFAULTS");
    gs_placement *placement = gs_place(model, projector, &where);
    CHECK((options.placement = placement));
    check_older_options(model, options);
    check_that_options_can_grow(model, projector);
    gs_context *context = gs_context_create(model, &options);
    float *logits = calloc((SEQUENCES + 1) * vocab_size, sizeof *logits);
    CHECK(context && logits && !strcmp(gs_context_device(context), where.device) && !gs_context_warning(context));
    check_sequences(context, logits + vocab_size, logits);
    check_refusals(context, logits + vocab_size, logits);
    check_copies(context, logits + vocab_size, logits);
    check_pictures(context, projector, logits + vocab_size, logits);
    free(logits);
    gs_context_free(context);
    gs_placement_free(placement);
    gs_projector_close(projector);
    gs_model_close(model);
    puts("ok");
}
