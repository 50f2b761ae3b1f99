/* The layers that families and towers are made of. A name is a tensor's, without its layer's prefix and its ending.
 * Sizes come from the file's keys. Biases, sinks, a fused Q, K and V, and experts need no option: the file shows them.
 */
#pragma once

#include "model/builder.h"

/* basic.c */

gs_value gs_rms_norm(gs_builder *b, gs_value x, const char *name);
gs_value gs_layer_norm(gs_builder *b, gs_value x, const char *name);
gs_value gs_norm_with(gs_builder *b, gs_value x, const char *name, gs_norm_args args);

/* Of each `group` columns by themselves, or with 0 of the whole row. The gain may be absent. */
gs_value gs_rms_norm_with(gs_builder *b, gs_value x, gs_weight gain, int group);
float gs_norm_epsilon(gs_builder *b, bool centers);

/* A matrix with its bias, which may be absent. */
typedef struct {
    gs_weight matrix, bias;
} gs_linear_weights;

gs_linear_weights gs_take_linear(gs_builder *b, const char *name, int rows, int columns);

/* Up to GS_MAX_MATRICES products of one input, side by side. */
gs_value gs_products(gs_builder *b, gs_value x, const gs_linear_weights *parts, int count, gs_product_args args);
gs_value gs_linear(gs_builder *b, gs_value x, const char *name, int rows, gs_activation activation);
gs_value gs_gated(gs_builder *b, gs_value x, gs_linear_weights gate, gs_linear_weights up, gs_activation activation);

/* Of two matrices, or of one that has the rows of both. */
gs_value gs_both_products(gs_builder *b, gs_value x, const char *joined, const char *first, int first_rows,
                          const char *second, int second_rows, gs_product_args args);

/* x * activation(factors), value by value. The factors may be one column. */
gs_value gs_multiplied(gs_builder *b, gs_value x, gs_value factors, gs_activation activation);

/* Each of so many heads has some columns of `first`, and then some of `second`, which may be absent. */
gs_value gs_joined(gs_builder *b, gs_value first, gs_value second, int heads, gs_join_args args);

/* A step that only copies, so that gs_scaled, gs_add or gs_assign can take any value. */
gs_value gs_copy(gs_builder *b, gs_value x);

/* The table's row for each token. */
gs_value gs_table_rows(gs_builder *b, gs_weight table);

/* rope.c: each gives the angles for gs_attention. */

/* With the file's base and scaling. It also sets the model's short_context. */
gs_value gs_rope_angles(gs_builder *b);

/* The same, but the ends of YaRN's ramp are not rounded to whole pairs, unless the file says so. */
gs_value gs_unrounded_rope_angles(gs_builder *b);

/* 1 + 0.1 * weight * ln(stretch) if the file has YaRN, and else 1. The usual angles have it for a weight of 1. */
float gs_yarn_magnitude(gs_builder *b, float weight);

/* The usual angles, with their magnitude multiplied. */
gs_value gs_amplified_rope_angles(gs_builder *b, float factor);

/* For the layers with a window, whose heads may have their own size. */
gs_value gs_unscaled_rope_angles(gs_builder *b, float base);

/* M-RoPE: the pairs are shared out among time, row and column. It also sets the model's has_sections. */
gs_value gs_sectioned_rope_angles(gs_builder *b);
gs_value gs_interleaved_rope_angles(gs_builder *b); /* the three take turns, and do not lie in runs */

/* In a tower: half of the pairs turn with a patch's row, and the others with its column. */
gs_value gs_patch_rope_angles(gs_builder *b);

/* attention.c */

typedef struct {
    int heads, kv_heads, key_size, value_size;
} gs_heads;

/* Of the layer that is being built, or else of the first. */
gs_heads gs_read_heads(gs_builder *b);
gs_heads gs_read_window_heads(gs_builder *b); /* with the sizes that the file may give for layers with a window */

/* A hybrid gives 0 KV heads to its other layers. */
bool gs_has_attention(gs_builder *b);

/* The layer's window, or 0. Unless the file has a pattern, each `default_period`th layer has none; with 0, all do. */
int gs_window(gs_builder *b, int default_period);

/* With a window, it is a ring. */
const gs_state *gs_new_cache(gs_builder *b, gs_heads heads, int window);

typedef struct {
    gs_value angles; /* absent for no RoPE */
    bool neox_rope;
    bool qk_norm;      /* of each head */
    bool wide_qk_norm; /* of all heads together */
    int window;
    float score_scale;                  /* unless the file has one; 0 is 1 / sqrt(key_size) */
    float score_cap, temperature_scale; /* these three are the attention op's */
    int temperature_length;
    gs_mask mask;
    gs_value chosen_blocks; /* by an indexer; absent for all */
    int block_tokens;
    const gs_state *cache; /* to write to, in place of one of the layer's own */
    bool only_reads_cache; /* the layer has no K and V: an earlier one wrote `cache` */
    bool is_gated;         /* attn_q has a sigmoid gate after each head */
    bool v_norm;           /* an RMS norm of each head, with no gain. A layer without attn_v then takes K for V */
    const char *output;    /* NULL is attn_output */
} gs_attention_options;

/* From the Q, K and V product to the output product. */
gs_value gs_attention(gs_builder *b, gs_value x, gs_attention_options options);

/* feed_forward.c */

typedef enum { GS_GATE_APART, GS_GATE_ABOVE_UP, GS_NO_GATE } gs_gate;

/* A dense one, or a mixture of experts with its shared expert, if it has one. */
gs_value gs_feed_forward(gs_builder *b, gs_value x, gs_activation activation, gs_gate gate);

typedef struct {
    gs_route_args choice;
    float scale; /* of the chosen experts' sum; 0 is 1 */
} gs_routing;

/* The same, with another routing than the softmax of the chosen experts' scores. */
gs_value gs_routed_feed_forward(gs_builder *b, gs_value x, gs_activation activation, gs_gate gate, gs_routing routing);

/* From the file's keys. `usual` is what the family has without them. */
gs_routing gs_read_routing(gs_builder *b, gs_route_args usual);

/* Its parts, for a family that has both, or gives the router an input of its own. */
gs_value gs_dense_feed_forward(gs_builder *b, gs_value x, gs_activation activation, gs_gate gate);
gs_value gs_routes(gs_builder *b, gs_value x, gs_route_args args);
gs_value gs_experts(gs_builder *b, gs_value x, gs_value routes, gs_product_args activation, gs_gate gate);

/* text.c */

/* A picture's tokens take the place of the table's rows, so `table_scale` leaves them as they are. */
gs_value gs_token_embedding(gs_builder *b, float table_scale);

/* The context can then be no longer than the table. */
gs_value gs_position_embedding(gs_builder *b);

/* Leaves out the last layers, if the file says that they are for multi-token prediction. */
void gs_skip_mtp_layers(gs_builder *b);

/* What follows a model's own layers, with `layer` in the middle. A row's embedding is the hidden state before it. */
gs_value gs_mtp_logits(gs_builder *b, void (*layer)(gs_builder *b, gs_value x));

/* Adds attention and then a SwiGLU feed-forward part to `x`, each after an RMS norm. */
void gs_llama_layer(gs_builder *b, gs_value x, gs_attention_options attention);
void gs_routed_layer(gs_builder *b, gs_value x, gs_attention_options attention, gs_routing routing);

/* Adds attention and then a feed-forward part to `x`, each with an RMS norm before it and one after. */
void gs_sandwich_layer(gs_builder *b, gs_value x, gs_attention_options attention, gs_activation activation,
                       gs_gate gate);

/* From the output matrix, or else from the embedding, with the file's soft cap. */
gs_value gs_logits(gs_builder *b, gs_value x);
