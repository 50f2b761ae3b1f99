/* load-mutants GGUF SEED COUNT [MODEL]: damages a valid file in many ways, and uses each result as far as the library
 * allows. With MODEL, the file is its projector or its adapter.
 *
 * The linker sends the library's file mapping here, and it gets an exactly sized heap copy: AddressSanitizer does not
 * see a read past the end of a mapping. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/numbers.h"
#include "format/gguf.h"
#include "ggsmith.h"

enum { SECONDS_PER_MUTANT = 20, MOST_PIXELS = 1 << 16 };

static gs_mapping mutant;
static uint64_t counter;

bool __real_gs_map_file(gs_mapping *mapping, const char *path);

bool __wrap_gs_map_file(gs_mapping *mapping, const char *path) {
    if (!mutant.bytes) return __real_gs_map_file(mapping, path);
    *mapping = mutant;
    return true;
}

void __wrap_gs_unmap_file(gs_mapping *mapping) { (void)mapping; }

static size_t random_below(size_t limit) { return gs_mix64(++counter) % limit; }

/* Most bytes are token text and weights, so most damage is aimed at the fields around the names. */
static size_t pick_offset(const gs_gguf *valid) {
    const uint8_t *start = valid->mapping.bytes;
    const size_t aim = random_below(10);
    if (aim == 0) return random_below(24);
    if (aim == 1) return random_below(valid->mapping.size);
    if (aim == 2) return random_below(valid->tensors->data - start);
    const gs_text name = aim < 8 ? valid->entries[random_below(valid->entry_count)].name
                                 : valid->tensors[random_below(valid->tensor_count)].name;
    const size_t at = (const uint8_t *)name.bytes - start;
    return random_below(8) ? at + name.length + 4 * random_below(aim < 8 ? 3 : 8)
                           : at - 8 + random_below(8 + name.length);
}

static void damage(const gs_gguf *valid, uint8_t *bytes, size_t size) {
    static const uint64_t EDGES[] = {
        0,         1,        2,          3,          8,          9,          31,        32,         255,
        256,       512,      1024,       1 << 16,    1 << 18,    1 << 22,    1 << 24,   0x7f800000, 0x7fc00000,
        INT32_MAX, 1u << 31, UINT32_MAX, 1ull << 32, 1ull << 47, 1ull << 61, INT64_MAX, 1ull << 63, UINT64_MAX - 31,
        UINT64_MAX};
    const size_t at = pick_offset(valid), width = 1 << random_below(4);
    uint64_t value = 0;
    if (at + width > size) return;
    memcpy(&value, bytes + at, width);
    switch (random_below(4)) {
    case 0: value ^= 1ull << random_below(8 * width); break;
    case 1: value += random_below(9) - 4; break;
    case 2: value = random_below(42); break;
    default: value = EDGES[random_below(GS_COUNT(EDGES))];
    }
    memcpy(bytes + at, &value, width);
}

static gs_context *context_for(const gs_model *model, const gs_adapter *adapter) {
    gs_context_options options = GS_CONTEXT_DEFAULTS;
    options.adapters = &(gs_scaled_adapter){adapter, 1};
    options.adapter_count = adapter != NULL;
    options.threads = 1;
    return gs_context_create(model, &options);
}

static void use(const gs_model *model, const gs_adapter *adapter) {
    static const char TEXT[] = "It's 12 naïve 你好 words,\n\n  <|end|> and a few more of them.";
    int32_t ids[4 * sizeof TEXT + 2], vocab_size = gs_model_property(model, GS_VOCAB_SIZE);
    gs_input inputs[7];
    const int64_t count =
        gs_tokenize(model, TEXT, sizeof TEXT - 1, GS_ADD_SPECIAL | GS_PARSE_SPECIAL, ids, GS_COUNT(ids));
    for (int i = 0; i < GS_COUNT(inputs); i++) inputs[i] = (gs_input){i < count ? ids[i] : vocab_size - 1, 0, i == 5};
    gs_context *context = context_for(model, adapter);
    float *logits = malloc(vocab_size * sizeof *logits);
    if (context && gs_eval(context, inputs, GS_COUNT(inputs), logits))
        gs_token_bytes(model, gs_sample(&(gs_sampling)GS_SAMPLING_DEFAULTS, logits, vocab_size, ids, count),
                       &(size_t){0});
    const gs_string texts[] = {{TEXT, sizeof TEXT - 1}, {"a", 1}};
    float *results = malloc(GS_COUNT(texts) * (gs_model_property(model, GS_VECTOR_WIDTH) + 1) * sizeof *results);
    if (context && !gs_embed(context, texts, GS_COUNT(texts), NULL, results, NULL))
        gs_rerank(context, texts, texts, GS_COUNT(texts), NULL, results, NULL);
    free(results);
    free(logits);
    gs_context_free(context);
}

static bool try_model(void) {
    gs_model *model = gs_model_open("mutant");
    if (model) use(model, NULL);
    gs_model_close(model);
    return model;
}

static bool try_adapter(const gs_model *model) {
    gs_adapter *adapter = gs_adapter_open(model, "mutant");
    if (adapter) use(model, adapter);
    gs_adapter_close(adapter);
    return adapter;
}

/* A mutant may rightly ask for a huge picture, which would only take long. */
static bool try_projector(const gs_model *model) {
    static const uint8_t RGB[23][31][3] = {{{1, 2, 3}}};
    const gs_prompt prompt = {
        sizeof prompt, GS_MEDIA_MARKER, strlen(GS_MEDIA_MARKER), 0, &(gs_bitmap){31, 23, **RGB}, 1};
    gs_projector *projector = gs_projector_open(model, "mutant");
    gs_context *context = projector ? context_for(model, NULL) : NULL;
    gs_image_shape s;
    if (context && gs_measure_image(projector, 31, 23, &s) &&
        s.overview_width * s.overview_height + s.tile_columns * s.tile_width * s.tile_rows * s.tile_height <
            MOST_PIXELS)
        gs_eval_prompt(context, projector, 0, &prompt, 0, NULL);
    gs_context_free(context);
    gs_projector_close(projector);
    return projector;
}

int main(int argc, char **argv) {
    static gs_gguf valid;
    static gs_model *model;
    if (argc < 4 || !gs_gguf_open(&valid, argv[1]) || (argc > 4 && !(model = gs_model_open(argv[4])))) return 2;
    counter = (uint64_t)atoi(argv[2]) << 32;
    const bool is_adapter = gs_gguf_entry(&valid, "adapter.type");
    int loaded = 0, refused = 0;
    while (loaded + refused < atoi(argv[3])) {
        alarm(SECONDS_PER_MUTANT);
        const size_t size = random_below(10) ? valid.mapping.size : GS_MIN(pick_offset(&valid) + 1, valid.mapping.size);
        uint8_t *bytes = memcpy(malloc(size), valid.mapping.bytes, size);
        for (size_t i = random_below(3) ? 1 : 2 + random_below(3); i--;) damage(&valid, bytes, size);
        mutant = (gs_mapping){bytes, size};
        gs_free(gs_describe_file("mutant"));
        const bool opened = is_adapter ? try_adapter(model) : model ? try_projector(model) : try_model();
        if (!opened && strncmp(gs_error(), "mutant: ", 8))
            return printf("the message does not name the file: %s\n", gs_error()) > 0;
        ++*(opened ? &loaded : &refused);
        free(bytes);
    }
    printf("{\"loaded\": %d, \"refused\": %d}\n", loaded, refused);
}
