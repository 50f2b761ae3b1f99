/* Products of a weight matrix with a batch of tokens, a few rows at a time.
 *
 * With quantized weights the two kernels round alike, so a token's result does not depend on its batch. A last bit
 * would matter, because the next product rounds its input to 8 bits. One sum takes each span's runs, in the order of
 * run_in_turn, and then their bases. A run adds up its groups' dots times their scales, and then takes its activations'
 * scale. */
#pragma once

#include "cpu/decode.h"
#include "cpu/simd/tile.h"
#include "cpu/variant.h"
#include "format/matrix.h"

enum {
    PANEL_ROWS = 64,          /* the most weight rows in one call */
    FEW_TOKENS = TILE_TOKENS, /* up to here, reading the weights in place beats unpacking them */
    SHORT_SPAN = SPAN / 2,
};

/* One token's span as int8, with a scale for each run. Or a short span as int16, with one scale. */
typedef struct {
    union {
        int8_t codes[SPAN];
        int32_t pairs[SHORT_SPAN / 2];
    };
    float scale[SPAN_RUNS];
    float total[2][SPAN_RUNS];   /* the sum of each group's values, which a weight's base multiplies */
    int32_t start[2][SPAN_RUNS]; /* partials that take the decoder's zero off each group's sum */
} activations;

typedef struct {
    int tokens;
    const float *values; /* [tokens][stride], of which the matrix's columns are read */
    size_t stride;
    const activations *quantized; /* [span][padded_tokens + others]; only where weights multiply as integers */
    int others;                   /* of a batch that these tokens are a slice of */
    bool reads_across_pages;      /* as in the frame */
} operand;

GS_INLINE int padded_tokens(int tokens) { return tokens > 1 ? GS_ROUND_UP(tokens, TILE_TOKENS) : tokens; }

/* The order in which a span's runs are decoded. */
GS_INLINE int run_in_turn(const decoder *d, int turn) {
    return d->pairs_skip_a_run ? run_of(d, turn / 2, turn % 2) : turn;
}

#define gs_quantize_token PER_VARIANT(gs_quantize_token)
#define gs_rounding_squares PER_VARIANT(gs_rounding_squares)
#define gs_quantize_remainder PER_VARIANT(gs_quantize_remainder)
#define gs_round_to_shorts PER_VARIANT(gs_round_to_shorts)
#define gs_multiply_shorts PER_VARIANT(gs_multiply_shorts)
#define gs_multiply_rows PER_VARIANT(gs_multiply_rows)
#define gs_multiply_lanes PER_VARIANT(gs_multiply_lanes)
#define gs_multiply_panel PER_VARIANT(gs_multiply_panel)

/* Quantizes one token of the operand into `all`, for weights of this quantized type. A padding token becomes zeros. */
void gs_quantize_token(gs_type type, int columns, const operand *x, int token, activations *all);

/* The expected sum of the squared errors in a token that has been quantized. */
float gs_rounding_squares(int columns, const operand *x, int token);

/* Quantizes what that rounding lost into `all`, or zeros if its squares are at most `harmless`. */
void gs_quantize_remainder(gs_type type, int columns, const operand *x, int token, float harmless, activations *all);

/* sums[token][i] = row `first` + i times the token, for i below `count`. The rest of sums[padded_tokens] is scratch. */
typedef void product(const gs_matrix *matrix, int first, int count, const operand *x, float (*sums)[PANEL_ROWS]);

/* For generation, which waits on memory: each row is read once, in place. Floats, and quantized types. */
product gs_multiply_rows, gs_multiply_lanes;

/* For prompts, which wait on arithmetic: a panel of rows is unpacked once, for all tokens. */
product gs_multiply_panel;

/* A quicker one for F16 and BF16, which rounds, in a variant that HAS_SHORT_DOTS. Each token is first rounded into
 * `all`. */
void gs_round_to_shorts(int columns, const operand *x, int token, activations *all);
product gs_multiply_shorts;
