/* The layers that vision towers share. */
#pragma once

#include "model/layers/layers.h"
#include "model/projector.h"

/* Converters disagree on the keys for a projector's widths, so here the tensor decides its rows. */
gs_value gs_sized_linear(gs_builder *b, gs_value x, const char *name, gs_activation activation);

/* One of a matrix's dimensions: 0 is the columns, and 1 the rows. */
int gs_weight_length(gs_builder *b, const char *name, int dimension);

/* Adds a table's rows for `side` patches along a view, after the class token's if the projector has one. */
void gs_add_learned_positions(gs_builder *b, gs_projector *projector, gs_value x, int side);

/* A square view's patches must divide into whole tokens. */
void gs_check_merge(gs_gguf *file, const gs_processor_settings *processor);

/* A quarter of a head's size in RoPE pairs, which turn with one part of a patch's position. Of n, pair i has the
 * frequency base ^ -((i + offset) / n). */
typedef struct {
    enum { GS_BY_ROW = 1, GS_BY_COLUMN } axis;
    double offset;
} gs_patch_axis;

/* The angles of these runs of pairs, one after the other. The file may have another base. */
gs_value gs_patch_angles(gs_builder *b, float usual_base, const gs_patch_axis *axes, int count);

typedef struct {
    gs_value angles; /* absent for no RoPE */
    bool norms_by_rms;
    int layers;            /* that are used, from the first. The file may hold more */
    int window_period;     /* each such layer sees the whole image, and the others a window. 0 is no windows */
    bool is_never_swapped; /* the kind is too new for files with the names of ffn_up and ffn_down swapped */
    void (*after_layer)(gs_builder *b, gs_value x); /* or NULL */
    bool has_adjacent_pairs;                        /* RoPE pairs values 2i and 2i + 1 of a head */
} gs_encoder_options;

/* The layers of a vision transformer, in place, with the norms before and after them that the file has. */
void gs_vision_encoder(gs_builder *b, gs_value x, gs_encoder_options options);

/* A whole SigLIP tower, on a square view. */
void gs_siglip(gs_builder *b, gs_projector *projector, gs_value patches, gs_value x);

/* `fallback` is the family's, for a file that names none. */
gs_activation gs_tower_activation(gs_builder *b, gs_activation fallback);

/* The mean of a token's patches, which lie side by side in `features`, times `scale`. */
gs_value gs_pooled(gs_builder *b, gs_value features, float scale);

/* Two products with an exact GELU between them. */
gs_value gs_mlp_head(gs_builder *b, gs_projector *projector, gs_value features);
