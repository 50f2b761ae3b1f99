/* LoRA files, in llama.cpp's layout. With shapes that end in a row's length, the model's tensor NAME may have:
 *     NAME.lora_a [rank][columns] and NAME.lora_b [rows][rank]. A stack has such a pair for each of its matrices
 *     token_embd.weight.lora_a [tokens][rank] and token_embd.weight.lora_b [width][rank]
 * Their product counts alpha / rank times, or once if alpha is 0. */
#pragma once

#include "model/model.h"

typedef struct {
    const gs_tensor *a, *b;
} gs_pair;

struct gs_adapter {
    const gs_model *model;
    gs_gguf file;
    float alpha;
    gs_pair *pairs; /* for each tensor of the model */
};

/* Whether the weight in this slot takes its tensor's pair. A tied output matrix does not take the embedding's. */
bool gs_is_adaptable(const gs_step *step, int slot);

/* The model's plan, with a low-rank term on each weight that the adapters change. It keeps no pointer to them. */
bool gs_adapt_plan(const gs_model *model, const gs_scaled_adapter *adapters, size_t count, gs_plan *plan,
                   gs_arena *arena);
