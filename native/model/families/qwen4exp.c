/* Qwen4 with experts. It has Qwen3.5's layers, but its residual is several streams (hyper-connections): each part of a
 * layer reads a gated mean of them, and adds its result to each with a weight of its own. */
#include "model/family.h"
#include "model/layers/indexer.h"
#include "model/layers/ngrams.h"
#include "model/layers/recurrent.h"

enum { ATTENTION_INTERVAL = 4, MOST_STREAMS = 64 };

/* The names of its tensors. The output's has no `inject`. */
typedef struct {
    const char *norm, *down, *up, *inject, *down_inject;
} connection;

static const connection OF_ATTENTION = {"hc_attn_norm", "hc_attn_down", "hc_attn_up", "hc_attn_inject",
                                        "hc_attn_down_inject"};
static const connection OF_EXPERTS = {"hc_ffn_norm", "hc_ffn_down", "hc_ffn_up", "hc_ffn_inject", "hc_ffn_down_inject"};
static const connection OF_OUTPUT = {"output_hc_norm", "output_hc_down", "output_hc_up"};

typedef struct {
    gs_value mean, injections;
} reading;

static gs_value stream(const gs_builder *b, gs_value streams, int i) {
    return gs_columns(streams, i * b->width, b->width);
}

static reading read_streams(gs_builder *b, gs_value streams, const connection *names) {
    const int count = streams.width / b->width;
    const int rank = gs_count(b->settings, "hyper_connection.low_rank", GS_MAX_WIDTH, GS_REQUIRED);
    const float share = 1.f / (float)count;
    const gs_value normed =
        gs_rms_norm_with(b, streams, gs_take_vector(b->weights, names->norm, streams.width), b->width);
    const gs_value products = names->inject ? gs_both_products(b, normed, names->down_inject, names->down, rank,
                                                               names->inject, count, (gs_product_args){GS_IDENTITY})
                                            : gs_linear(b, normed, names->down, rank, GS_IDENTITY);
    const gs_value low = gs_columns(gs_scaled(b, products, share), 0, rank);
    const gs_value silu = gs_multiplied(b, low, low, GS_SIGMOID);
    const gs_value gates = gs_linear(b, silu, names->up, streams.width, GS_IDENTITY);
    gs_value mean = {0};
    for (int i = 0; i < count; i++) {
        const gs_value own =
            gs_scaled(b, gs_multiplied(b, stream(b, normed, i), stream(b, gates, i), GS_SIGMOID), share);
        if (i) gs_add(b, mean, own);
        else mean = own;
    }
    return (reading){mean, gs_columns(products, rank, products.width - rank)};
}

static void add_to_streams(gs_builder *b, gs_value streams, gs_value y, gs_value injections) {
    for (int i = 0; i < injections.width; i++)
        gs_add(b, stream(b, streams, i),
               gs_scaled(b, gs_multiplied(b, y, gs_columns(injections, i, 1), GS_SIGMOID), 2));
}

static gs_value mixed_tokens(gs_builder *b, gs_value x, gs_value angles) {
    if (gs_is_recurrent(b, ATTENTION_INTERVAL)) return gs_delta_net(b, x, false, GS_SIGMOID);
    const gs_attention_options options = {.angles = angles, .neox_rope = true, .qk_norm = true, .is_gated = true};
    return gs_attention(b, x, gs_with_indexer(b, x, options));
}

static gs_value qwen4exp(gs_builder *b) {
    const int most_streams = GS_MIN(MOST_STREAMS, GS_MAX_WIDTH / b->width);
    const int count = gs_count(b->settings, "hyper_connection.count", most_streams, GS_REQUIRED);
    const gs_value x = gs_joined(b, gs_token_embedding(b, 1), (gs_value){0}, count, (gs_join_args){b->width});
    const gs_value angles = gs_interleaved_rope_angles(b);
    gs_skip_mtp_layers(b);
    const gs_ngram_embeddings ngrams = gs_look_up_ngrams(b);
    while (gs_next_layer(b)) {
        if (b->layer == ngrams.layer) gs_add_ngrams(b, x, ngrams);
        reading read = read_streams(b, x, &OF_ATTENTION);
        add_to_streams(b, x, mixed_tokens(b, read.mean, angles), read.injections);
        read = read_streams(b, x, &OF_EXPERTS);
        add_to_streams(b, x, gs_feed_forward(b, read.mean, GS_SILU, GS_GATE_APART), read.injections);
    }
    return gs_logits(b, read_streams(b, x, &OF_OUTPUT).mean);
}

const gs_family gs_family_qwen4exp = {"qwen4exp", qwen4exp};
