/* A family is a row: its name in GGUF, then switches for how it differs from Llama. Biases, a fused Q, K and V, and
 * experts need no switch, because the file shows them. */
#pragma once

#include "plan/plan.h"

typedef struct {
    const char *architecture;
    bool pairs_apart;       /* RoPE pairs the two halves of a head */
    bool norms_heads;       /* of Q and K */
    bool norms_branches;    /* what attention and the feed-forward part add to the residual stream */
    bool centers_norms;     /* LayerNorm */
    bool scales_embedding;  /* by the root of the width */
    bool learned_positions; /* in place of RoPE */
    bool uses_gelu;
    bool has_sections; /* M-RoPE: RoPE's pairs are shared out among time, row and column */
    enum { GS_GATE_APART, GS_GATE_ABOVE_UP, GS_NO_GATE } gate;
    int window_period;     /* every such layer has no window, unless the file gives another pattern */
    bool windows_own_rope; /* layers with a window have their own base, and no scaling */
    int head_width_layers; /* at this depth, attention is scaled by width / heads in place of the head size */
} gs_family;

static const gs_family GS_FAMILIES[] = {
    {"llama", .pairs_apart = false},
    {"qwen2", .pairs_apart = true},
    {"qwen2vl", .pairs_apart = true, .has_sections = true},
    {"qwen3", .pairs_apart = true, .norms_heads = true},
    {"qwen3moe", .pairs_apart = true, .norms_heads = true},
    {"phi3", .pairs_apart = true, .gate = GS_GATE_ABOVE_UP},
    {"gemma3", .pairs_apart = true, .norms_heads = true, .norms_branches = true, .scales_embedding = true,
     .uses_gelu = true, .window_period = 6, .windows_own_rope = true, .head_width_layers = 62},
    {"gpt2", .centers_norms = true, .learned_positions = true, .uses_gelu = true, .gate = GS_NO_GATE},
};
