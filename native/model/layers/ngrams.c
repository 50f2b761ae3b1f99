#include "model/layers/ngrams.h"

#include "model/layers/recurrent.h"
#include "plan/ngrams.h"

/* The first `count` of a key's numbers. A double would round the 64-bit ones. */
static gs_weight whole_numbers(gs_builder *b, const char *name, int count) {
    const char *key = gs_key(b->settings, name);
    const gs_entry *entry = gs_gguf_array(b->file, key, false, true);
    float *pieces = gs_gguf_alloc(b->file, count, GS_NUMBER_PIECES * sizeof *pieces);
    if (entry && (entry->count < (size_t)count || (entry->type != GS_VALUE_U64 && entry->type != GS_VALUE_I64)))
        gs_gguf_fail(b->file, "%s should have %d integers of 64 bits." GS_REMEDY_DAMAGED, key, count);
    if (b->file->failed) return (gs_weight){0};
    for (int i = 0; i < count; i++) {
        uint64_t number;
        memcpy(&number, entry->items + i * sizeof number, sizeof number);
        gs_put_whole_number(pieces, i, number);
    }
    return gs_computed_vector(pieces, count * GS_NUMBER_PIECES);
}

static void check_ranges(gs_builder *b, const gs_step *step, int heads) {
    const uint64_t rows = step->weights[GS_TABLE].rows;
    for (int head = 0; head < heads && !b->file->failed; head++) {
        const uint64_t offset = gs_whole_number(&step->weights[GS_HEAD_OFFSETS], head);
        const uint64_t size = gs_whole_number(&step->weights[GS_HEAD_SIZES], head);
        if (!size || offset > rows || size > rows - offset)
            gs_gguf_fail(b->file, "n-gram head %d does not lie within per_layer_token_embd.weight." GS_REMEDY_DAMAGED,
                         head);
    }
}

static int read_layer(gs_builder *b) {
    const char *key = gs_key(b->settings, "ple.layers");
    const gs_entry *layers = gs_gguf_array(b->file, key, false, false);
    if (!layers || !layers->count) return GS_NO_LAYER;
    const double layer = gs_entry_number(layers, 0);
    if (layers->count == 1 && layer >= 0 && layer < b->plan->layer_count) return (int)layer;
    gs_gguf_fail(b->file, "%s should name one of the model's layers." GS_REMEDY_DAMAGED, key);
    return GS_NO_LAYER;
}

static gs_ngrams_args read_args(gs_builder *b) {
    gs_settings *s = b->settings;
    gs_ngrams_args args = {gs_gguf_integer(b->file, gs_key(s, "ple.ngram_size"), 2, GS_MAX_NGRAM, GS_REQUIRED)};
    args.heads_per_ngram = gs_count(s, "ple.heads_per_ngram", GS_MAX_HEADS / (args.longest - 1), GS_REQUIRED);
    args.end_token = gs_gguf_integer(b->file, gs_key(s, "ple.eos_token_id"), 0, GS_MAX_VOCAB, GS_REQUIRED);
    args.image_token = gs_gguf_integer(b->file, gs_key(s, "ple.image_token_id"), 0, GS_MAX_VOCAB, args.end_token);
    return args;
}

gs_ngram_embeddings gs_look_up_ngrams(gs_builder *b) {
    const int layer = read_layer(b);
    if (layer == GS_NO_LAYER) return (gs_ngram_embeddings){GS_NO_LAYER};
    const gs_ngrams_args args = read_args(b);
    const int heads = (args.longest - 1) * args.heads_per_ngram;
    const int size = gs_count(b->settings, "embedding_length_per_layer_input", GS_MAX_WIDTH / heads, GS_REQUIRED);
    const gs_tensor *table = gs_find_weight(b->weights, "per_layer_token_embd");
    const int rows = table ? (int)GS_MIN(table->shape[1], INT32_MAX) : 1;
    gs_step step = {GS_OP_NGRAMS, .args.ngrams = args};
    step.weights[GS_TABLE] = gs_take_matrix(b->weights, "per_layer_token_embd", rows, size);
    step.weights[GS_MULTIPLIERS] = whole_numbers(b, "ple.layer_multipliers", args.longest);
    step.weights[GS_HEAD_OFFSETS] = whole_numbers(b, "ple.head_offsets", heads);
    step.weights[GS_HEAD_SIZES] = whole_numbers(b, "ple.head_vocab_sizes", heads);
    check_ranges(b, &step, heads);
    return (gs_ngram_embeddings){layer, args.longest, gs_emit(b, step, heads * size)};
}

static gs_value norm_each_stream(gs_builder *b, gs_value streams, const char *name) {
    return gs_rms_norm_with(b, streams, gs_take_vector(b->weights, name, streams.width), b->width);
}

void gs_add_ngrams(gs_builder *b, gs_value streams, gs_ngram_embeddings embeddings) {
    const int width = b->width, count = streams.width / width;
    gs_linear_weights parts[2];
    parts[0] = gs_take_linear(b, "ple_key", streams.width, embeddings.rows.width);
    parts[1] = gs_take_linear(b, "ple_value", width, embeddings.rows.width);
    const gs_value both = gs_products(b, embeddings.rows, parts, 2, (gs_product_args){GS_IDENTITY});
    const gs_value keys = norm_each_stream(b, gs_columns(both, 0, streams.width), "ple_norm_key");
    const gs_value queries = norm_each_stream(b, streams, "ple_norm_query");
    const gs_value gates = gs_emit(b, (gs_step){GS_OP_SIMILARITY, .in = {keys, queries}}, count);
    const gs_value values =
        gs_joined(b, gs_columns(both, streams.width, width), (gs_value){0}, count, (gs_join_args){width});
    for (int i = 0; i < count; i++) {
        const gs_value own = gs_columns(values, i * width, width);
        gs_assign(b, own, gs_multiplied(b, own, gs_columns(gates, i, 1), GS_SIGMOID));
    }
    const int tap_count = gs_count(b->settings, "ple.conv_kernel", GS_MAX_TAPS, GS_REQUIRED);
    const gs_weight taps = gs_take_as_floats(b->weights, "ple_conv1d.weight", streams.width, tap_count);
    const gs_value normed = norm_each_stream(b, values, "ple_norm_conv");
    const gs_value convolved =
        gs_convolved(b, normed, taps, (gs_weight){0}, (gs_convolution_args){GS_SILU, embeddings.longest});
    gs_add(b, streams, gs_copy(b, values));
    gs_add(b, streams, gs_copy(b, convolved));
}
