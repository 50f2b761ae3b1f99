/* A text or a pair of texts between the tokens of the post-processor, cut to a length. */
#include "tokens/vocab.h"

/* `tokenizers`' longest_first: the shorter text keeps up to half of the room, and the longer one gets the rest. Of two
 * equal ones, the second counts as longer. */
static void share_room(size_t lengths[2], size_t room) {
    const int shorter = lengths[0] > lengths[1];
    if (lengths[0] + lengths[1] <= room) return;
    lengths[shorter] = GS_MIN(lengths[shorter], room / 2);
    lengths[!shorter] = room - lengths[shorter];
}

/* `own` has the ids of each text, `room` apart. */
static size_t fill_template(const gs_template *template, const int32_t *own, size_t room, const size_t lengths[2],
                            int32_t *ids, int32_t *types) {
    size_t count = 0;
    for (int i = 0; i < template->count; i++) {
        const int32_t id = template->ids[i], text = id == GS_SECOND_TEXT;
        const int32_t *part = id < 0 ? own + text * room : &id;
        for (size_t k = 0; k < (id < 0 ? lengths[text] : 1); k++, count++) {
            ids[count] = part[k];
            if (types) types[count] = template->types[i];
        }
    }
    return count;
}

bool gs_vocab_encode_wrapped(const gs_vocab *vocab, const gs_text *texts, int text_count, uint32_t flags, size_t limit,
                             int32_t *ids, int32_t *types, gs_wrapped *result) {
    const gs_template *template = text_count == 2 ? &vocab->pair : &vocab->single;
    const size_t added = template->count - text_count;
    if (limit < added)
        return gs_fail("the limit is %zu tokens, and the tokenizer itself adds %zu. Raise the limit.", limit, added);
    const size_t room = limit - added;
    gs_arena arena = {0};
    int32_t *own = GS_NEW(&arena, int32_t, text_count *room);
    size_t lengths[2] = {0, 0};
    bool done = own;
    for (int i = 0; i < text_count && done; i++) {
        const int64_t count = gs_vocab_encode_start(vocab, texts[i], flags & ~GS_ADD_SPECIAL, own + i * room, room);
        lengths[i] = count;
        done = count >= 0;
    }
    if (done) {
        result->uncut_count = added + lengths[0] + lengths[1];
        share_room(lengths, room);
        result->count = fill_template(template, own, room, lengths, ids, types);
    }
    gs_arena_free(&arena);
    return done;
}
