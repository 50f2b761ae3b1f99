/* MiniCPM-V 2.6: SigLIP on slices of any shape, and a resampler. */
#include <math.h>

#include "model/layers/vision.h"

enum { VERSION_2_6 = 3, RESAMPLER_HEAD_SIZE = 128 };
_Static_assert((int)GS_MAX_QUERIES <= (int)GS_MAX_BATCH, "the queries are the selected rows of one batch");

static void read_processor(gs_settings *s, gs_processor_settings *p) {
    gs_gguf_integer(s->file, "clip.minicpmv_version", VERSION_2_6, VERSION_2_6, GS_REQUIRED);
    p->scheme = GS_SLICES;
    p->queries = gs_gguf_integer(s->file, "clip.minicpmv_query_num", 1, GS_MAX_QUERIES, 64);
    p->most_tiles = gs_gguf_integer(s->file, "clip.ggsmith.most_slices", 1, GS_MAX_SLICES, 9);
    p->numbers_images = gs_gguf_integer(s->file, "clip.ggsmith.numbers_images", 0, 1, true);
}

static void encode(gs_builder *b, gs_projector *projector, gs_value patches, gs_value x) {
    gs_add(b, x, gs_linear(b, patches, "v.patch_embd", b->width, GS_IDENTITY));
    gs_add_learned_positions(b, projector, x, (int)sqrt(gs_weight_length(b, "v.position_embd", 1)));
    gs_vision_encoder(b, x, (gs_encoder_options){.layers = b->plan->layer_count});
}

/* Only the keys know where the patches are. */
static const gs_state *cache_patches(gs_builder *b, gs_value x, gs_heads heads) {
    const gs_value v = gs_linear(b, gs_layer_norm(b, x, "resampler.ln_kv"), "resampler.attn.v", x.width, GS_IDENTITY);
    const gs_value placed = gs_input_value(b, GS_SINUSOIDAL, x.width);
    gs_add(b, placed, gs_layer_norm(b, x, "resampler.ln_kv"));
    const gs_value k = gs_linear(b, placed, "resampler.attn.k", x.width, GS_IDENTITY);
    const gs_state *cache = gs_new_cache(b, heads, 0);
    gs_emit_in_place(b, (gs_step){GS_OP_ROPE, .in = {k, v}, .state = cache, .args.rope.head_size = heads.key_size});
    return cache;
}

/* Learned queries attend to the patches. */
static gs_value project(gs_builder *b, gs_projector *projector, gs_value features) {
    const gs_value x = gs_sized_linear(b, features, "resampler.kv", GS_IDENTITY);
    const int width = x.width, heads = GS_MAX(width / RESAMPLER_HEAD_SIZE, 1), head_size = width / heads;
    if (width < RESAMPLER_HEAD_SIZE || width % heads)
        gs_gguf_fail(b->file, "a width of %d over %d heads cannot be run." GS_REMEDY_DAMAGED, width, heads);
    const gs_state *cache = cache_patches(b, x, (gs_heads){heads, heads, head_size, head_size});

    b->selected = true;
    const gs_weight queries = gs_take_bare_matrix(b->weights, "resampler.query", projector->processor.queries, width);
    const gs_value normed = gs_layer_norm(b, gs_table_rows(b, queries), "resampler.ln_q");
    const gs_value q = gs_linear(b, normed, "resampler.attn.q", width, GS_IDENTITY);
    const gs_attention_args args = {heads, 1 / sqrtf((float)GS_MAX(head_size, 1)), GS_MASK_WHOLE_IMAGE};
    const gs_value attended =
        gs_emit(b, (gs_step){GS_OP_ATTENTION, .in = {q}, .state = cache, .args.attention = args}, width);
    const gs_value mixed = gs_linear(b, attended, "resampler.attn.out", width, GS_IDENTITY);
    gs_skip_weights(b->weights, "resampler.pos_embed");
    return gs_sized_linear(b, gs_layer_norm(b, mixed, "resampler.ln_post"), "resampler.proj", GS_IDENTITY);
}

const gs_tower gs_tower_minicpm = {
    .name = "resampler",
    .token = "<slice>",
    .read_processor = read_processor,
    .encode = encode,
    .project = project,
};
