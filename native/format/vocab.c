#include "format/vocab.h"

#include "base/numbers.h"

/* Values of tokenizer.ggml.token_type. */
enum { KIND_NORMAL = 1, KIND_UNKNOWN, KIND_CONTROL, KIND_USER_DEFINED, KIND_UNUSED };

enum { MAX_MERGES = 1 << 22, LONGEST_MERGE = 4096 };

/* Byte-level BPE spells a byte as itself if it is visible in Latin-1, and the 68 others as U+0100 and on. */
static int byte_spelled_by(int32_t character) {
    if (character < 0x100)
        return character > ' ' && (character < 0x7f || character > 0xa0) && character != 0xad ? character : -1;
    int index = character - 0x100;
    return index <= ' ' ? index : index < 67 ? index - 33 + 0x7f : index == 67 ? 0xad : -1;
}

/* Writes the bytes that `spelling` stands for, which are never more. Gives NULL bytes for other text. */
static gs_text unspell(gs_text spelling, char *bytes) {
    size_t length = 0;
    for (size_t at = 0; at < spelling.length;) {
        int byte = byte_spelled_by(gs_utf8_next(spelling, &at));
        if (byte < 0) return (gs_text){NULL, 0};
        bytes[length++] = (char)byte;
    }
    return (gs_text){bytes, length};
}

static size_t table_mask(size_t count) {
    size_t slots = 2;
    while (slots < 2 * count) slots *= 2;
    return slots - 1;
}

static int32_t *token_slot(const gs_vocab *vocab, gs_text bytes, bool is_added) {
    uint64_t hash = bytes.length;
    for (size_t i = 0; i < bytes.length; i++) hash = (hash ^ (uint8_t)bytes.bytes[i]) * 0x100000001b3u;
    for (hash = gs_mix64(hash);; hash++) {
        int32_t *slot = &vocab->token_slots[hash & vocab->token_mask];
        if (!*slot) return slot;
        const gs_token *token = &vocab->tokens[*slot - 1];
        if (token->is_added == is_added && !gs_text_compare(token->bytes, bytes)) return slot;
    }
}

static gs_merge *merge_slot(const gs_vocab *vocab, int32_t left, int32_t right) {
    for (uint64_t hash = gs_mix64((uint64_t)left << 32 | (uint32_t)right);; hash++) {
        gs_merge *slot = &vocab->merge_slots[hash & vocab->merge_mask];
        if (!slot->rank || (slot->left == left && slot->right == right)) return slot;
    }
}

int32_t gs_vocab_find(const gs_vocab *vocab, gs_text bytes, bool is_added) {
    return *token_slot(vocab, bytes, is_added) - 1;
}

const gs_merge *gs_vocab_merge(const gs_vocab *vocab, int32_t left, int32_t right) {
    const gs_merge *slot = merge_slot(vocab, left, right);
    return slot->rank ? slot : NULL;
}

/* An added token is stored as plain text, yet merges may also use or make it, under its byte-level spelling. */
static int32_t find_spelled(const gs_vocab *vocab, gs_text spelling) {
    char buffer[LONGEST_MERGE];
    gs_text bytes = unspell(spelling, buffer);
    int32_t id = bytes.bytes ? gs_vocab_find(vocab, bytes, false) : GS_NO_TOKEN;
    return id == GS_NO_TOKEN ? gs_vocab_find(vocab, spelling, true) : id;
}

static size_t total_length(const gs_entry *strings) {
    size_t total = 0;
    const uint8_t *cursor = strings->items;
    for (size_t i = 0; i < strings->count; i++) total += gs_next_string(&cursor).length;
    return total;
}

static bool load_tokens(gs_vocab *vocab, gs_gguf *file) {
    const gs_entry *spellings = gs_gguf_array(file, "tokenizer.ggml.tokens", true, true);
    const gs_entry *kinds = gs_gguf_array(file, "tokenizer.ggml.token_type", false, false);
    if (file->failed) return false;
    if (!spellings->count || spellings->count > GS_MAX_VOCAB)
        return gs_gguf_fail(file, "has %zu tokens; 1 to %d are allowed." GS_REMEDY_DAMAGED, spellings->count,
                            GS_MAX_VOCAB);
    if (kinds && kinds->count != spellings->count)
        return gs_gguf_fail(file, "has %zu tokens but %zu token types." GS_REMEDY_DAMAGED, spellings->count,
                            kinds->count);
    vocab->size = (int32_t)spellings->count;
    vocab->token_mask = table_mask(vocab->size);
    vocab->tokens = gs_gguf_alloc(file, vocab->size, sizeof(gs_token));
    vocab->token_slots = gs_gguf_alloc(file, vocab->token_mask + 1, sizeof(int32_t));
    char *pool = gs_gguf_alloc(file, total_length(spellings), 1);
    const uint8_t *cursor = spellings->items;
    for (int32_t id = 0; id < vocab->size && !file->failed; id++) {
        gs_token *token = &vocab->tokens[id];
        gs_text spelling = gs_next_string(&cursor);
        double kind = kinds ? gs_entry_number(kinds, id) : KIND_NORMAL;
        token->is_added = kind == KIND_UNKNOWN || kind == KIND_CONTROL || kind == KIND_USER_DEFINED;
        token->is_control = kind == KIND_UNKNOWN || kind == KIND_CONTROL || kind == KIND_UNUSED;
        gs_text bytes = token->is_added ? spelling : unspell(spelling, pool);
        pool += spelling.length;
        token->bytes = bytes.bytes ? bytes : spelling;
        if (kind == KIND_UNUSED || !bytes.length) continue; /* no text gives this token */
        if (token->is_added && bytes.length > GS_LONGEST_ADDED_TOKEN)
            return gs_gguf_fail(file, "added token %d has %zu bytes; the limit is %d." GS_REMEDY_DAMAGED, id,
                                bytes.length, GS_LONGEST_ADDED_TOKEN);
        if (token->is_added) vocab->starts_added[(uint8_t)*bytes.bytes] = vocab->is_added_length[bytes.length] = true;
        *token_slot(vocab, bytes, token->is_added) = id + 1;
    }
    return !file->failed;
}

static void find_byte_tokens(gs_vocab *vocab) {
    for (int32_t c = 0; c < 0x100 + 68; c++) {
        const char utf8[] = {(char)(c < 0x80 ? c : 0xc0 | c >> 6), (char)(0x80 | (c & 0x3f))};
        if (byte_spelled_by(c) >= 0)
            vocab->byte_tokens[byte_spelled_by(c)] = find_spelled(vocab, (gs_text){utf8, c < 0x80 ? 1 : 2});
    }
}

/* A merge is "left right". Spellings hold no spaces. */
static bool add_merge(gs_vocab *vocab, gs_text text, int32_t rank) {
    const char *space = memchr(text.bytes, ' ', text.length);
    if (!space || text.length > LONGEST_MERGE) return false;
    gs_text left = {text.bytes, space - text.bytes}, right = {space + 1, text.length - left.length - 1};
    char joined[LONGEST_MERGE];
    memcpy(joined, left.bytes, left.length);
    memcpy(joined + left.length, right.bytes, right.length);
    gs_merge merge = {find_spelled(vocab, left), find_spelled(vocab, right), rank,
                      find_spelled(vocab, (gs_text){joined, text.length - 1})};
    if (merge.left < 0 || merge.right < 0 || merge.merged < 0) return false;
    *merge_slot(vocab, merge.left, merge.right) = merge;
    return true;
}

static bool load_merges(gs_vocab *vocab, gs_gguf *file) {
    const gs_entry *merges = gs_gguf_array(file, "tokenizer.ggml.merges", true, true);
    if (!merges) return false;
    if (merges->count > MAX_MERGES)
        return gs_gguf_fail(file, "has %zu merges; the limit is %d." GS_REMEDY_DAMAGED, merges->count, MAX_MERGES);
    vocab->merge_mask = table_mask(merges->count);
    vocab->merge_slots = gs_gguf_alloc(file, vocab->merge_mask + 1, sizeof(gs_merge));
    const uint8_t *cursor = merges->items;
    for (size_t i = 0; i < merges->count && !file->failed; i++) {
        gs_text text = gs_next_string(&cursor);
        if (!add_merge(vocab, text, (int32_t)i + 1))
            gs_gguf_fail(file, "the merge \"%.*s\" does not join two tokens into a third." GS_REMEDY_DAMAGED,
                         GS_SHOW(text));
    }
    return !file->failed;
}

static int32_t token_id(const gs_vocab *vocab, gs_gguf *file, const char *key) {
    return gs_gguf_integer(file, key, 0, vocab->size - 1, GS_NO_TOKEN);
}

static void mark_end(gs_vocab *vocab, double id) {
    if (id >= 0 && id < vocab->size) vocab->tokens[(int32_t)id].is_end = true;
}

static void load_end_tokens(gs_vocab *vocab, gs_gguf *file) {
    mark_end(vocab, vocab->eos);
    mark_end(vocab, token_id(vocab, file, "tokenizer.ggml.eot_token_id"));
    mark_end(vocab, token_id(vocab, file, "tokenizer.ggml.eom_token_id"));
    const gs_entry *all = gs_gguf_array(file, "tokenizer.ggml.eos_token_ids", false, false);
    for (size_t i = 0; all && i < all->count; i++) mark_end(vocab, gs_entry_number(all, i));
    /* Files without the full list rely on llama.cpp knowing these by name. */
    static const char *const USUAL[] = {"<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>"};
    for (int i = 0; !all && i < GS_COUNT(USUAL); i++) mark_end(vocab, gs_vocab_find(vocab, gs_text_of(USUAL[i]), true));
}

bool gs_vocab_load(gs_vocab *vocab, gs_gguf *file) {
    gs_text model = gs_gguf_string(file, "tokenizer.ggml.model", NULL);
    if (!gs_text_is(model, "gpt2"))
        return gs_gguf_fail(file, "the tokenizer \"%.*s\" is not supported. Use a model with byte-level BPE (gpt2).",
                            GS_SHOW(model));
    gs_text splitter = gs_gguf_string(file, "tokenizer.ggml.pre", NULL);
    if (!(vocab->splitter = gs_find_splitter(splitter)))
        return gs_gguf_fail(file,
                            "the pre-tokenizer \"%.*s\" is not supported. Convert the model with `ggsmith convert`.",
                            GS_SHOW(splitter));
    if (!load_tokens(vocab, file) || !load_merges(vocab, file)) return false;
    find_byte_tokens(vocab);
    vocab->bos = token_id(vocab, file, "tokenizer.ggml.bos_token_id");
    vocab->eos = token_id(vocab, file, "tokenizer.ggml.eos_token_id");
    vocab->adds_bos = gs_gguf_integer(file, "tokenizer.ggml.add_bos_token", 0, 1, vocab->splitter->adds_bos);
    vocab->adds_eos = gs_gguf_integer(file, "tokenizer.ggml.add_eos_token", 0, 1, false);
    if ((vocab->adds_bos && vocab->bos < 0) || (vocab->adds_eos && vocab->eos < 0))
        return gs_gguf_fail(file, "asks for a BOS or EOS token that it does not name." GS_REMEDY_DAMAGED);
    load_end_tokens(vocab, file);
    return !file->failed;
}
