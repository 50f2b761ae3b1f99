#include "tokens/roles.h"

enum { MAX_TOKEN_TYPE = 255 };

static int32_t token_id(const gs_vocab *vocab, gs_gguf *file, const char *key, int32_t fallback) {
    return gs_gguf_integer(file, key, 0, vocab->size - 1, fallback < vocab->size ? fallback : GS_NO_TOKEN);
}

static int32_t added_id(const gs_vocab *vocab, const char *text) {
    return gs_find_token(&vocab->raw.names, gs_text_of(text));
}

/* The fallbacks are llama.cpp's, which are the ids in BERT and in T5. */
static void load_ids(gs_vocab *vocab, gs_gguf *file) {
    int32_t bos = GS_NO_TOKEN, eos = GS_NO_TOKEN, unknown = GS_NO_TOKEN;
    if (vocab->kind == GS_WORDPIECE) {
        bos = token_id(vocab, file, "tokenizer.ggml.cls_token_id", 101);
        eos = token_id(vocab, file, "tokenizer.ggml.seperator_token_id", 102);
        unknown = 100;
    } else if (vocab->kind == GS_UNIGRAM) {
        eos = 1;
        unknown = 2;
    }
    vocab->bos = token_id(vocab, file, "tokenizer.ggml.bos_token_id", bos);
    vocab->eos = token_id(vocab, file, "tokenizer.ggml.eos_token_id", eos);
    vocab->unknown =
        vocab->kind == GS_BYTE_BPE ? GS_NO_TOKEN : token_id(vocab, file, "tokenizer.ggml.unknown_token_id", unknown);
    if (unknown != GS_NO_TOKEN && vocab->unknown == GS_NO_TOKEN)
        gs_gguf_fail(file, "has no tokenizer.ggml.unknown_token_id." GS_REMEDY_DAMAGED);
}

static void add_part(gs_template *template, int32_t id, int32_t type) {
    template->ids[template->count] = id;
    template->types[template->count++] = type;
}

/* In other converters' WordPiece files, llama.cpp adds both tokens whatever the keys say. */
static void load_single(gs_vocab *vocab, gs_gguf *file) {
    const gs_vocab_kind kind = vocab->kind;
    const bool adds_both = kind == GS_WORDPIECE && !gs_gguf_entry(file, "tokenizer.ggsmith.normalizers");
    const bool usually_adds_bos = vocab->splitter.names ? vocab->splitter.adds_bos : kind != GS_UNIGRAM;
    const bool adds_bos = adds_both || gs_gguf_integer(file, "tokenizer.ggml.add_bos_token", 0, 1, usually_adds_bos);
    const bool adds_eos = adds_both || gs_gguf_integer(file, "tokenizer.ggml.add_eos_token", 0, 1, kind == GS_UNIGRAM);
    const int32_t eos = adds_both ? token_id(vocab, file, "tokenizer.ggml.seperator_token_id", vocab->eos) : vocab->eos;
    if ((adds_bos && vocab->bos < 0) || (adds_eos && eos < 0))
        gs_gguf_fail(file, "asks for a BOS or EOS token that it does not name." GS_REMEDY_DAMAGED);
    if (adds_bos) add_part(&vocab->single, vocab->bos, 0);
    const int32_t second_bos = token_id(vocab, file, "tokenizer.ggsmith.second_bos_token_id", GS_NO_TOKEN);
    if (adds_bos && !adds_eos && second_bos >= 0) add_part(&vocab->single, second_bos, 0); /* two tokens at most */
    add_part(&vocab->single, GS_FIRST_TEXT, 0);
    if (adds_eos) add_part(&vocab->single, eos, 0);
}

/* BERT's [CLS] a [SEP] b [SEP], or RoBERTa's <s> a </s> </s> b </s>. Only WordPiece gives the second its own type. */
static void assume_pair(gs_vocab *vocab) {
    const int32_t last = vocab->single.ids[vocab->single.count - 1];
    const bool is_like_roberta = last >= 0 && gs_text_is(vocab->tokens[last].bytes, "</s>");
    const int32_t type = vocab->kind == GS_WORDPIECE && !is_like_roberta;
    vocab->pair = vocab->single;
    if (is_like_roberta) add_part(&vocab->pair, last, 0);
    add_part(&vocab->pair, GS_SECOND_TEXT, type);
    if (last >= 0) add_part(&vocab->pair, last, type);
}

/* False unless each part is in range, and each text is there once. */
static bool read_pair(gs_vocab *vocab, const gs_entry *ids, const gs_entry *types) {
    if (!types || types->count != ids->count || ids->count > GS_MAX_TEMPLATE_PARTS) return false;
    int firsts = 0, seconds = 0;
    for (size_t i = 0; i < ids->count; i++) {
        const double id = gs_entry_number(ids, i), type = gs_entry_number(types, i);
        if (!(id >= GS_SECOND_TEXT && id < vocab->size && type >= 0 && type <= MAX_TOKEN_TYPE)) return false;
        add_part(&vocab->pair, (int32_t)id, (int32_t)type);
        firsts += (int32_t)id == GS_FIRST_TEXT;
        seconds += (int32_t)id == GS_SECOND_TEXT;
    }
    return firsts == 1 && seconds == 1;
}

static void load_pair(gs_vocab *vocab, gs_gguf *file) {
    const gs_entry *ids = gs_gguf_array(file, "tokenizer.ggsmith.pair_ids", false, false);
    const gs_entry *types = gs_gguf_array(file, "tokenizer.ggsmith.pair_types", false, false);
    if (!ids) assume_pair(vocab);
    else if (!read_pair(vocab, ids, types))
        gs_gguf_fail(file, "tokenizer.ggsmith.pair_ids and pair_types do not describe a pair." GS_REMEDY_DAMAGED);
}

static void mark_end(gs_vocab *vocab, double id) {
    if (id >= 0 && id < vocab->size) vocab->tokens[(int32_t)id].is_end = true;
}

static void load_end_tokens(gs_vocab *vocab, gs_gguf *file) {
    mark_end(vocab, vocab->eos);
    mark_end(vocab, token_id(vocab, file, "tokenizer.ggml.eot_token_id", GS_NO_TOKEN));
    mark_end(vocab, token_id(vocab, file, "tokenizer.ggml.eom_token_id", GS_NO_TOKEN));
    const gs_entry *all = gs_gguf_array(file, "tokenizer.ggml.eos_token_ids", false, false);
    for (size_t i = 0; all && i < all->count; i++) mark_end(vocab, gs_entry_number(all, i));
    if (all) return;
    /* Files without the full list rely on llama.cpp knowing these by name. */
    static const char *const USUAL[] = {"<|endoftext|>", "<|end_of_text|>", "<|im_end|>",      "<|eot_id|>",
                                        "<|eom_id|>",    "<|return|>",      "<|call|>",        "<end_of_turn>",
                                        "<eos>",         "<turn|>",         "<|tool_response>"};
    for (int i = 0; i < GS_COUNT(USUAL); i++) mark_end(vocab, added_id(vocab, USUAL[i]));
    /* In gpt-oss's format, a reply goes on after the <|end|> of its reasoning. */
    if (added_id(vocab, "<|return|>") == GS_NO_TOKEN) mark_end(vocab, added_id(vocab, "<|end|>"));
}

bool gs_load_roles(gs_vocab *vocab, gs_gguf *file) {
    load_ids(vocab, file);
    load_single(vocab, file);
    if (file->failed) return false;
    load_pair(vocab, file);
    load_end_tokens(vocab, file);
    return !file->failed;
}
