#include "tokens/normalizer.h"

#include "base/numbers.h"
#include "tokens/unicode.h"

enum { LONGEST_NORMALIZED_TEXT = 1 << 28 }; /* so that places in a word fit 31 bits once its spaces are marked */

typedef struct gs_normalizer_step step;

struct gs_normalizer_step {
    const char *name;
    void (*apply)(const step *s, const gs_normalizer *normalizer, gs_text text, gs_text_buffer *out);
    uint32_t argument;       /* a class of characters, a normal form or a count */
    const char *replacement; /* for what the step finds */
    bool keeps_ascii;        /* so that most texts can skip it */
};

static void to_normal_form(const step *s, const gs_normalizer *normalizer, gs_text text, gs_text_buffer *out) {
    (void)normalizer;
    gs_append_normal_form(out, text, s->argument);
}

static void lowercase(const step *s, const gs_normalizer *normalizer, gs_text text, gs_text_buffer *out) {
    (void)s, (void)normalizer;
    gs_append_lowercase(out, text);
}

static void apply_charsmap(const step *s, const gs_normalizer *normalizer, gs_text text, gs_text_buffer *out) {
    (void)s;
    gs_apply_charsmap(&normalizer->charsmap, text, out);
}

/* Without a replacement, each character of the class gets a space on both sides. */
static void replace_class(const step *s, const gs_normalizer *normalizer, gs_text text, gs_text_buffer *out) {
    (void)normalizer;
    size_t copied = 0;
    for (size_t at = 0, next = 0; at < text.length; at = next) {
        if (!(gs_next_class(text, &next) & s->argument)) continue;
        gs_append(out, gs_slice(text, copied, at));
        if (s->replacement) {
            gs_append(out, gs_text_of(s->replacement));
        } else {
            gs_append(out, gs_text_of(" "));
            gs_append(out, gs_slice(text, at, next));
            gs_append(out, gs_text_of(" "));
        }
        copied = next;
    }
    gs_append(out, gs_slice(text, copied, text.length));
}

/* The argument is the fewest spaces that count. If that is 1, each is replaced on its own. */
static void replace_space_runs(const step *s, const gs_normalizer *normalizer, gs_text text, gs_text_buffer *out) {
    (void)normalizer;
    for (size_t at = 0, end; at < text.length; at = end) {
        end = at + 1;
        const bool is_space = text.bytes[at] == ' ';
        while (is_space && s->argument > 1 && end < text.length && text.bytes[end] == ' ') end++;
        gs_append(out, is_space && end - at >= s->argument ? gs_text_of(s->replacement) : gs_slice(text, at, end));
    }
}

static void strip_left(const step *s, const gs_normalizer *normalizer, gs_text text, gs_text_buffer *out) {
    (void)s, (void)normalizer;
    gs_append(out, gs_slice(text, gs_past_spaces(text, 0), text.length));
}

static void strip_right(const step *s, const gs_normalizer *normalizer, gs_text text, gs_text_buffer *out) {
    (void)s, (void)normalizer;
    gs_append(out, gs_slice(text, 0, gs_before_spaces(text, 0, text.length)));
}

static const step STEPS[] = {
    {"nfc", to_normal_form, GS_COMPOSED, .keeps_ascii = true},
    {"nfd", to_normal_form, .keeps_ascii = true},
    {"nfkc", to_normal_form, GS_COMPATIBLE | GS_COMPOSED, .keeps_ascii = true},
    {"nfkd", to_normal_form, GS_COMPATIBLE, .keeps_ascii = true},
    {"lowercase", .apply = lowercase},
    {"charsmap", .apply = apply_charsmap},
    {"drop_controls", replace_class, GS_BERT_CONTROL, .replacement = ""},
    {"plain_spaces", replace_class, GS_SPACE, .replacement = " "},
    {"space_han", replace_class, GS_BERT_HAN, .keeps_ascii = true},
    {"drop_accents", replace_class, GS_BERT_ACCENT, "", .keeps_ascii = true},
    {"drop_marks", replace_class, GS_COMBINING_MARK, "", .keeps_ascii = true},
    {"merge_spaces", replace_space_runs, 2, .replacement = " "},
    {"mark_space_runs", replace_space_runs, 2, .replacement = GS_SPACE_MARK},
    {"mark_spaces", replace_space_runs, 1, .replacement = GS_SPACE_MARK},
    {"strip_left", .apply = strip_left},
    {"strip_right", .apply = strip_right},
};

bool gs_add_normalizer_step(gs_normalizer *normalizer, gs_gguf *file, gs_text name) {
    if (normalizer->step_count == GS_MAX_NORMALIZER_STEPS)
        return gs_gguf_fail(file, "has more than %d normalizer steps." GS_REMEDY_DAMAGED, GS_MAX_NORMALIZER_STEPS);
    for (const step *s = STEPS; s < STEPS + GS_COUNT(STEPS); s++) {
        if (!gs_text_is(name, s->name)) continue;
        normalizer->steps[normalizer->step_count++] = s;
        return s->apply != apply_charsmap || gs_load_charsmap(&normalizer->charsmap, file);
    }
    return gs_gguf_fail(file, "the normalizer \"%.*s\" is not supported. Convert the model with `ggsmith convert`.",
                        GS_SHOW(name));
}

static bool is_ascii(gs_text text) {
    uint8_t bits = 0;
    for (size_t i = 0; i < text.length; i++) bits |= (uint8_t)text.bytes[i];
    return bits < 0x80;
}

gs_text gs_normalize_text(const gs_normalizer *normalizer, gs_text text, gs_text_buffer buffers[2]) {
    int written = 0;
    for (int i = 0; i < normalizer->step_count; i++) {
        const step *s = normalizer->steps[i];
        if (s->keeps_ascii && is_ascii(text)) continue;
        gs_text_buffer *out = &buffers[written++ % 2];
        out->length = 0;
        s->apply(s, normalizer, text, out);
        if (out->length > LONGEST_NORMALIZED_TEXT) {
            out->failed = true;
            gs_fail("the text has %zu bytes once it is normalized; the limit is %d. Shorten it, or pass it in parts.",
                    out->length, LONGEST_NORMALIZED_TEXT);
        }
        text = gs_written(out);
    }
    return text;
}
