/* program GGUF MMPROJ: calls every function of version 1's header, with each of its structs. It never changes. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ggsmith.h"

#define CHECK(condition)                                                                                               \
    ((condition) ? (void)0 : exit(printf("line %d: %s (%s)\n", __LINE__, #condition, gs_error()) > 0))

static void check_description(char *description, const char *words) {
    CHECK(description && strstr(description, words));
    gs_free(description);
}

static void use_quantizers(void) {
    float values[32], importance[32];
    unsigned char plain[34], weighted[34], rounded[34];
    for (int i = 0; i < 32; i++) {
        values[i] = (float)(i - 16) / 8;
        importance[i] = 1;
    }
    CHECK(gs_quantize(0, values, 32, 8, plain) && gs_quantize_weighted(0, values, 32, 8, weighted, importance, 32));
    memcpy(rounded, plain, sizeof rounded);
    memset(rounded + 2, 0, 32);
    CHECK(gs_round_onto(8, values, 32, rounded) && !memcmp(rounded, plain, sizeof plain) && weighted[2 + 16] == 0);
}

static void use_pictures(gs_context *context, const gs_model *model, const gs_projector *projector, float *logits) {
    static uint8_t rgb[56][84][3];
    static float pixels[3 * 56 * 84], embeddings[6 * 32];
    for (size_t i = 0; i < sizeof rgb; i++) ((uint8_t *)rgb)[i] = (uint8_t)(i * 7);
    const gs_bitmap image = {84, 56, **rgb};
    gs_image_shape shape;
    CHECK(gs_measure_image(projector, 84, 56, &shape) && shape.tokens == 6 && shape.overview_height == 56);
    CHECK(gs_model_property(model, GS_WIDTH) == 32 && gs_encode_image(context, projector, &image, embeddings));
    CHECK(gs_prepare_image(projector, &image, pixels));
    printf("%.3f %.3f\n", pixels[100], embeddings[100]);

    gs_prompt prompt = GS_PROMPT_DEFAULTS;
    prompt.text = GS_MEDIA_MARKER "a";
    prompt.length = strlen(prompt.text);
    prompt.images = &image;
    prompt.image_count = 1;
    int32_t ids[9];
    CHECK(gs_tokenize_prompt(projector, &prompt, ids, 9) == 9 && ids[1] == GS_IMAGE_TOKEN);
    CHECK(gs_eval_prompt(context, projector, 1, &prompt, 1, logits));
    const float first = logits[0];
    CHECK(gs_truncate(context, 1, 4) && gs_eval_prompt_part(context, projector, 1, &prompt, 4, 9, 1, logits));
    CHECK(fabsf(logits[0] - first) < 1e-4f);
    printf("%.3f\n", first);
}

static void generate(gs_context *context, const gs_model *model, float *logits) {
    int32_t ids[32];
    const char *text = "The lighthouse keeper<|end|>";
    int64_t count = gs_tokenize(model, text, strlen(text), GS_ADD_SPECIAL | GS_PARSE_SPECIAL, ids, 24);
    CHECK(count > 0 && gs_token_flags(model, ids[count - 1]) == (GS_TOKEN_CONTROL | GS_TOKEN_END));
    for (int i = 0; i < count - 1; i++) CHECK(gs_eval(context, &(gs_input){ids[i], 0, false}, 1, NULL));
    gs_sampling sampling = GS_SAMPLING_DEFAULTS;
    sampling.seed = 5;
    for (int i = 0; i < 8; i++) {
        CHECK(gs_eval(context, &(gs_input){ids[count - 1], 0, true}, 1, logits));
        ids[count] = gs_sample(&sampling, logits, (int32_t)gs_model_property(model, GS_VOCAB_SIZE), ids, count);
        size_t length;
        CHECK(gs_token_bytes(model, ids[count], &length));
        printf("%d ", ids[count++]);
    }
    puts("");
}

int main(int argc, char **argv) {
    CHECK(argc == 3 && *gs_version() && gs_variant() && gs_default_threads() > 0);
    check_description(gs_describe_system(), "\"variant\"");
    check_description(gs_describe_file(argv[1]), "qwen2vl");
    gs_model *model = gs_model_open(argv[1]);
    CHECK(model);
    check_description(gs_describe_plan(model), "\"steps\"");
    size_t length;
    CHECK(gs_model_string(model, "general.architecture", &length) && length == strlen("qwen2vl"));
    gs_projector *projector = gs_projector_open(model, argv[2]);
    CHECK(projector);

    gs_placement_options where = GS_PLACEMENT_DEFAULTS;
    where.device = "CPU";
    gs_placement *placement = gs_place(model, projector, &where);
    gs_context_options options = GS_CONTEXT_DEFAULTS;
    options.length = 40;
    options.sequences = 2;
    options.placement = placement;
    options.key_type = options.value_type = "f32";
    gs_context *context = gs_context_create(model, &options);
    CHECK(placement && context && gs_context_length(context) == 40);
    CHECK(!strcmp(gs_context_device(context), "CPU") && !gs_context_warning(context));

    float *logits = malloc(gs_model_property(model, GS_VOCAB_SIZE) * sizeof *logits);
    generate(context, model, logits);
    use_pictures(context, model, projector, logits);
    use_quantizers();
    free(logits);
    gs_context_free(context);
    gs_placement_free(placement);
    gs_projector_close(projector);
    gs_model_close(model);
}
