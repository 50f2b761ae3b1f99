/* Open-addressed hash tables, at most two thirds full: texts to tokens, and pairs of tokens to their merges. */
#pragma once

#include "base/numbers.h"
#include "base/text.h"

enum { GS_NO_TOKEN = -1 };

typedef struct {
    const char *bytes; /* NULL marks a free slot */
    uint32_t length;
    int32_t token;
} gs_name;

typedef struct {
    gs_name *slots;
    size_t mask;
} gs_names;

typedef struct {
    int32_t left, right;
    uint32_t rank; /* from 1; 0 marks a free slot */
    int32_t merged;
} gs_merge;

typedef struct {
    gs_merge *slots;
    size_t mask;
} gs_merges;

static inline size_t gs_table_mask(size_t count) {
    size_t slots = 2;
    while (2 * slots < 3 * count + 1) slots *= 2;
    return slots - 1;
}

/* FNV-1a, which gives the hash of each prefix on its way. */
#define GS_EMPTY_HASH 0xcbf29ce484222325u
static inline uint64_t gs_hash_more(uint64_t hash, char byte) { return (hash ^ (uint8_t)byte) * 0x100000001b3u; }

/* These three give the slot that holds the key, or the free one where it belongs. */

static inline gs_name *gs_hashed_slot(const gs_names *names, gs_text text, uint64_t hash) {
    for (hash = gs_mix64(hash);; hash++) {
        gs_name *slot = &names->slots[hash & names->mask];
        if (!slot->bytes || !gs_text_compare((gs_text){slot->bytes, slot->length}, text)) return slot;
    }
}

static inline gs_name *gs_name_slot(const gs_names *names, gs_text text) {
    uint64_t hash = GS_EMPTY_HASH;
    for (size_t i = 0; i < text.length; i++) hash = gs_hash_more(hash, text.bytes[i]);
    return gs_hashed_slot(names, text, hash);
}

static inline gs_merge *gs_merge_slot(const gs_merges *merges, int32_t left, int32_t right) {
    for (uint64_t hash = gs_mix64((uint64_t)left << 32 | (uint32_t)right);; hash++) {
        gs_merge *slot = &merges->slots[hash & merges->mask];
        if (!slot->rank || (slot->left == left && slot->right == right)) return slot;
    }
}

static inline int32_t gs_find_token(const gs_names *names, gs_text text) {
    const gs_name *slot = gs_name_slot(names, text);
    return slot->bytes ? slot->token : GS_NO_TOKEN;
}

static inline void gs_name_token(gs_names *names, gs_text text, int32_t token) {
    *gs_name_slot(names, text) = (gs_name){text.bytes, (uint32_t)text.length, token};
}
