/* Prompts that mix text and pictures. Each marker becomes its family's markup, which is tokenized along with the text
 * beside it, as the processors do. */
#include "base/error.h"
#include "model/projector.h"
#include "runtime/eval.h"
#include "runtime/images/encode.h"
#include "runtime/images/spans.h"
#include "runtime/options.h"
#include "tokens/unicode.h"

typedef struct {
    const gs_projector *projector;
    gs_prompt prompt;
    gs_arena arena;
    char *markup;
    char *pending; /* the text since the last run of a picture's tokens */
    size_t pending_length;
    int32_t *ids;
    size_t count, capacity;
    size_t image_tokens;
} layout;

/* The text's length if there is none. */
static size_t next_marker(const gs_prompt *prompt, size_t at) {
    const gs_text text = {prompt->text, prompt->length};
    for (; at < text.length; at++)
        if (gs_has_at(text, at, GS_MEDIA_MARKER) &&
            !((prompt->flags & GS_PARSE_ESCAPES) && at && text.bytes[at - 1] == GS_ESCAPE))
            break;
    return at;
}

static bool check_markers(const gs_prompt *prompt) {
    size_t markers = 0;
    for (size_t at = next_marker(prompt, 0); at < prompt->length; at = next_marker(prompt, at + 1)) markers++;
    return markers == prompt->image_count ||
           gs_fail("the prompt has %zu image markers, but the number of images is %zu. Write " GS_MEDIA_MARKER
                   " once for each.",
                   markers, prompt->image_count);
}

/* Returns the number of the picture's tokens, or -1, and leaves its markup in the layout. */
static int mark_up(layout *l, size_t number, int *runs) {
    const gs_bitmap *image = &l->prompt.images[number];
    gs_arrangement arrangement;
    if (!gs_arrange(&l->projector->processor, (gs_size){image->width, image->height}, &arrangement)) return -1;
    *runs = gs_write_markup(&l->projector->processor, &arrangement, number, l->markup);
    return gs_token_count(&l->projector->processor, &arrangement);
}

static bool take_memory(layout *l) {
    size_t bytes = l->prompt.length;
    l->markup = GS_NEW(&l->arena, char, GS_MARKUP_BYTES);
    if (!l->markup) return false;
    for (size_t i = 0; i < l->prompt.image_count; i++) {
        int runs, tokens = mark_up(l, i, &runs);
        if (tokens < 0) return false;
        l->image_tokens += tokens;
        if (l->image_tokens > GS_MAX_CONTEXT)
            return gs_fail("the images have over %d tokens. Give fewer.", GS_MAX_CONTEXT);
        bytes += strlen(l->markup);
    }
    l->capacity = 4 * bytes + 2 + l->image_tokens;
    l->pending = GS_NEW(&l->arena, char, bytes);
    l->ids = GS_NEW(&l->arena, int32_t, l->capacity);
    return l->pending && l->ids;
}

static void add_text(layout *l, const char *bytes, size_t length) {
    if (length) memcpy(l->pending + l->pending_length, bytes, length);
    l->pending_length += length;
}

static bool tokenize_pending(layout *l, bool is_last) {
    const uint32_t flags = (l->prompt.flags & GS_PUBLIC_FLAGS) | GS_PARSE_SPECIAL | (l->count ? GS_FOLLOWS_TOKENS : 0) |
                           (is_last ? 0 : GS_PRECEDES_TOKENS);
    const int64_t count = gs_vocab_encode(&l->projector->model->vocab, (gs_text){l->pending, l->pending_length}, flags,
                                          l->ids + l->count, l->capacity - l->count);
    l->count += GS_MAX(count, 0);
    l->pending_length = 0;
    return count >= 0;
}

static bool add_image(layout *l, size_t number) {
    int runs = 1, tokens = mark_up(l, number, &runs);
    for (const char *at = l->markup; *at; at++) {
        if (*at != *GS_RUN) add_text(l, at, 1);
        else if (!tokenize_pending(l, false)) return false;
        else
            for (int i = 0; i < tokens / runs; i++) l->ids[l->count++] = GS_IMAGE_TOKEN;
    }
    return true;
}

static bool lay_out(layout *l, const gs_projector *projector, const gs_prompt *given) {
    *l = (layout){projector, .prompt = GS_PROMPT_DEFAULTS};
    const gs_prompt *prompt = &l->prompt;
    if (!gs_read_options(&l->prompt, given, "GS_PROMPT_DEFAULTS") || !check_markers(prompt) || !take_memory(l))
        return false;
    for (size_t at = 0, number = 0;; number++) {
        const size_t end = next_marker(prompt, at);
        if (end > at) add_text(l, prompt->text + at, end - at);
        if (end == prompt->length) return tokenize_pending(l, true);
        if (!add_image(l, number)) return false;
        at = end + strlen(GS_MEDIA_MARKER);
    }
}

int64_t gs_tokenize_prompt(const gs_projector *projector, const gs_prompt *prompt, int32_t *ids, size_t capacity) {
    layout l = {0};
    const bool done = lay_out(&l, projector, prompt) &&
                      (!ids || l.count <= capacity ||
                       gs_fail("the prompt has %zu tokens, and there is room for %zu.", l.count, capacity));
    if (done && ids) memcpy(ids, l.ids, l.count * sizeof *ids);
    gs_arena_free(&l.arena);
    return done ? (int64_t)l.count : -1;
}

static gs_image_token image_token_at(const gs_image_shape *shape, int index, const float *embedding) {
    const int advance = index == shape->tokens - 1 ? GS_MAX(shape->columns, shape->rows) : 0;
    return (gs_image_token){embedding, index / shape->columns, index % shape->columns, advance};
}

/* `image_tokens` has an entry for each token of the prompt. */
static bool encode_images(layout *l, gs_context *context, size_t first, size_t end, gs_image_token *image_tokens) {
    const size_t width = l->projector->model->image_width;
    size_t at = 0;
    for (size_t number = 0; number < l->prompt.image_count; number++) {
        const gs_bitmap *image = &l->prompt.images[number];
        gs_image_shape shape;
        if (!gs_measure_image(l->projector, image->width, image->height, &shape)) return false;
        float *embeddings = gs_arena_alloc(&l->arena, shape.tokens, width * sizeof(float));
        if (!embeddings) return false;
        gs_range wanted = {0};
        for (int i = 0; i < shape.tokens; i++) {
            while (l->ids[at] != GS_IMAGE_TOKEN) at++;
            if (at < first) wanted.first++;
            if (at < end) wanted.end++;
            image_tokens[at++] = image_token_at(&shape, i, embeddings + i * width);
        }
        if (wanted.first < wanted.end && !gs_encode_bitmap(context, l->projector, image, wanted, embeddings))
            return false;
    }
    return true;
}

/* The longest run around `at` of only text or only a picture's tokens. */
static gs_range run_around(const layout *l, int at) {
    const bool is_image = l->ids[at] == GS_IMAGE_TOKEN;
    gs_range run = {at, at};
    while (run.first > 0 && (l->ids[run.first - 1] == GS_IMAGE_TOKEN) == is_image) run.first--;
    while ((size_t)run.end < l->count && (l->ids[run.end] == GS_IMAGE_TOKEN) == is_image) run.end++;
    return run;
}

/* Texts and spans take turns. `inputs` are those of the part, and `image_tokens` those of the whole prompt. */
static bool eval_with_spans(const layout *l, gs_context *context, const gs_input *inputs,
                            const gs_image_token *image_tokens, gs_range part, float *logits) {
    const int32_t sequence = inputs->sequence, length = context->sequences[sequence].length;
    for (int at = part.first; at < part.end;) {
        const gs_range run = run_around(l, at);
        const int count = GS_MIN(run.end, part.end) - at, skipped = at - run.first;
        int wanted = 0;
        for (int i = 0; i < count; i++) wanted += inputs[i].wants_logits;
        const gs_span span = {image_tokens[run.first].embedding, run.end - run.first, l->projector->processor.token_id};
        const bool done = span.embeddings ? gs_eval_span(context, sequence, &span, (gs_range){skipped, skipped + count},
                                                         wanted, logits)
                                          : gs_eval(context, inputs, count, logits);
        if (!done) {
            gs_truncate(context, sequence, GS_MIN(length, context->sequences[sequence].length));
            return false;
        }
        if (wanted) logits += (size_t)wanted * context->model->vocab.size;
        inputs += count;
        at += count;
    }
    return true;
}

static bool evaluate(layout *l, gs_context *context, int32_t sequence, size_t first, size_t end, size_t wanted,
                     float *logits) {
    if (first > end || end > l->count)
        return gs_fail("tokens %zu to %zu are asked for, but the prompt has %zu.", first, end, l->count);
    const size_t count = end - first;
    if (wanted > count) return gs_fail("%zu rows of logits are wanted, but the prompt has %zu tokens.", wanted, count);
    gs_input *inputs = GS_NEW(&l->arena, gs_input, count);
    gs_image_token *image_tokens = GS_NEW(&l->arena, gs_image_token, l->count);
    if (!inputs || !image_tokens) return false;
    const gs_processor_settings *processor = &l->projector->processor;
    for (size_t i = 0; i < count; i++)
        inputs[i] = (gs_input){l->ids[first + i] == GS_IMAGE_TOKEN ? processor->token_id : l->ids[first + i], sequence,
                               i >= count - wanted};
    if (!gs_check_inputs(context, inputs, count, logits) || /* before the long work */
        !encode_images(l, context, first, end, image_tokens))
        return false;
    if (count && processor->longest_span)
        return eval_with_spans(l, context, inputs, image_tokens, (gs_range){(int)first, (int)end}, logits);
    return gs_eval_with_images(context, inputs, image_tokens + first, count, logits);
}

bool gs_eval_prompt_part(gs_context *context, const gs_projector *projector, int32_t sequence, const gs_prompt *prompt,
                         size_t first, size_t end, size_t wanted, float *logits) {
    layout l = {0};
    const bool done = gs_check_projector(context, projector) && lay_out(&l, projector, prompt) &&
                      evaluate(&l, context, sequence, first, end, wanted, logits);
    gs_arena_free(&l.arena);
    return done;
}

bool gs_eval_prompt(gs_context *context, const gs_projector *projector, int32_t sequence, const gs_prompt *prompt,
                    size_t wanted, float *logits) {
    const int64_t count = gs_tokenize_prompt(projector, prompt, NULL, 0);
    return count >= 0 && gs_eval_prompt_part(context, projector, sequence, prompt, 0, count, wanted, logits);
}

/* Of the view that has the first wanted token. */
static int32_t append_span(gs_context *context, const gs_views *views, int32_t sequence, gs_range wanted,
                           float *logits) {
    const int count = views->shape.columns * views->shape.rows, start = wanted.first / count * count;
    const int end = GS_MIN(wanted.end, start + count);
    const gs_span span = {views->embeddings + (size_t)start * views->projector->model->image_width, count,
                          views->projector->processor.token_id};
    const gs_range part = {wanted.first - start, end - start};
    return gs_eval_span(context, sequence, &span, part, logits && end == wanted.end, logits) ? end : -1;
}

static int32_t append_ready_tokens(gs_context *context, gs_views *views, int32_t sequence, gs_range wanted,
                                   float *logits, gs_arena *arena) {
    const int count = wanted.end - wanted.first;
    gs_input *inputs = GS_NEW(arena, gs_input, count);
    gs_image_token *image_tokens = GS_NEW(arena, gs_image_token, count);
    if (!inputs || !image_tokens) return -1;
    const size_t width = views->projector->model->image_width;
    for (int i = 0; i < count; i++) {
        const int index = wanted.first + i;
        inputs[i] = (gs_input){views->projector->processor.token_id, sequence, logits && i == count - 1};
        image_tokens[i] = image_token_at(&views->shape, index, views->embeddings + index * width);
    }
    gs_range ready = {wanted.first, wanted.first + 1};
    if (!gs_check_inputs(context, inputs, count, logits) || !gs_encode_tokens(context, views, ready)) return -1;
    if (views->projector->processor.longest_span) return append_span(context, views, sequence, wanted, logits);
    while (ready.end < wanted.end && views->missing_view[ready.end] == GS_NO_VIEW) ready.end++;
    return gs_eval_with_images(context, inputs, image_tokens, ready.end - ready.first, logits) ? ready.end : -1;
}

bool gs_projector_is_causal(const gs_projector *projector) { return !projector->processor.longest_span; }

int32_t gs_eval_views(gs_context *context, gs_views *views, int32_t sequence, int32_t first, int32_t end,
                      float *logits) {
    if (!gs_check_projector(context, views->projector) ||
        !gs_check_range("the picture's first token", first, 0, views->shape.tokens - 1) ||
        !gs_check_range("the end of the picture's tokens", end, first + 1, views->shape.tokens))
        return -1;
    gs_arena arena = {0};
    const int32_t next = append_ready_tokens(context, views, sequence, (gs_range){first, end}, logits, &arena);
    gs_arena_free(&arena);
    return next;
}
