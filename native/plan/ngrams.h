/* What the back ends' steps for n-gram embeddings share. */
#pragma once

#include "plan/plan.h"

/* Computed weights are floats. So a whole number of 64 bits is four of them, each with 16 bits, the lowest first. */
enum { GS_NUMBER_PIECES = 4, GS_PIECE_BITS = 16 };

static inline void gs_put_whole_number(float *pieces, int place, uint64_t number) {
    for (int i = 0; i < GS_NUMBER_PIECES; i++)
        pieces[place * GS_NUMBER_PIECES + i] = (uint16_t)(number >> i * GS_PIECE_BITS);
}

GS_ANYWHERE uint64_t gs_whole_number(const gs_weight *numbers, int place) {
    uint64_t number = 0;
    for (int i = 0; i < GS_NUMBER_PIECES; i++)
        number |= (uint64_t)gs_floats_of(numbers)[place * GS_NUMBER_PIECES + i] << i * GS_PIECE_BITS;
    return number;
}

/* The table's row for one head. `weights` are the step's. */
GS_ANYWHERE const uint8_t *gs_ngram_row(const gs_ngrams_args *args, const gs_weight *weights, const gs_row *row,
                                        int head) {
    uint64_t hash = (row->embedding ? args->image_token : row->token) * gs_whole_number(&weights[GS_MULTIPLIERS], 0);
    bool has_ended = false;
    for (int back = 1; back < 2 + head / args->heads_per_ngram; back++) {
        int32_t token = has_ended || back > row->index ? args->end_token : row->earlier_tokens[back - 1];
        if (token == GS_IMAGE_TOKEN) token = args->image_token;
        has_ended = token == args->end_token;
        hash ^= token * gs_whole_number(&weights[GS_MULTIPLIERS], back);
    }
    const int64_t size = (int64_t)gs_whole_number(&weights[GS_HEAD_SIZES], head), rest = (int64_t)hash % size;
    const uint64_t offset = gs_whole_number(&weights[GS_HEAD_OFFSETS], head);
    return gs_weight_row(&weights[GS_TABLE], offset + (rest < 0 ? rest + size : rest));
}

/* Of the similarity step, from a head's dot product. A NaN stays one. */
GS_ANYWHERE float gs_similarity(float dot, int size) {
    const float d = dot / sqrtf((float)size), distance = d < 0 ? -d : d;
    const float root = sqrtf(distance < GS_LEAST_SIMILARITY ? GS_LEAST_SIMILARITY : distance);
    return d == 0 ? 0 : d < 0 ? -root : root;
}
