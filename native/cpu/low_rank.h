/* The two products of a low-rank term. Each adds in one order for any number of tokens, so a token's result does not
 * depend on its batch. */
#pragma once

#include "base/numbers.h"
#include "cpu/product.h"

#define gs_project PER_VARIANT(gs_project)
#define gs_prefetch_low_rank PER_VARIANT(gs_prefetch_low_rank)
#define gs_add_low_rank PER_VARIANT(gs_add_low_rank)

/* lows[token][k] = scale k * row k of A times the token. `items` are the places in `lows` to fill. */
void gs_project(const gs_matrix *matrix, const operand *x, gs_range items, float *lows);

/* Starts to fetch what gs_add_low_rank needs for these rows, which is too scattered for the CPU's own prefetcher. */
void gs_prefetch_low_rank(const gs_low_rank *term, int first, int count);

/* sums[token][i] += row `first` + i of B times lows[token]. The rest of a token's sums is scratch. */
void gs_add_low_rank(const gs_low_rank *term, int first, int count, const float *lows, int tokens,
                     float (*sums)[PANEL_ROWS]);
