#include "tokens/expression.h"

#include "base/numbers.h"
#include "tokens/unicode.h"

enum { DEEPEST_GROUP = 16, UNBOUNDED = -1, LONG_S = 0x17f, KELVIN_SIGN = 0x212a };

/* After a failure it stands at the end, so that every loop stops. */
typedef struct {
    gs_expression *out;
    gs_text source;
    size_t at;
    int depth;
    bool ignores_case, failed;
} parser;

static void fail(parser *p) {
    p->failed = true;
    p->at = p->source.length;
}

static bool is_at_end(const parser *p) { return p->at == p->source.length; }

static bool skips(parser *p, const char *text) {
    if (!gs_has_at(p->source, p->at, text)) return false;
    p->at += strlen(text);
    return true;
}

static void expect(parser *p, const char *text) {
    if (!skips(p, text)) fail(p);
}

/* The number in at most that many digits, or -1 for none. */
static int read_number(parser *p, int base, int most_digits) {
    int number = -1;
    for (; most_digits > 0 && !is_at_end(p); most_digits--, p->at++) {
        const int byte = (uint8_t)p->source.bytes[p->at], letter = (byte | 0x20) - 'a';
        const int digit = byte >= '0' && byte <= '9' ? byte - '0' : letter >= 0 ? letter + 10 : base;
        if (digit >= base) break;
        number = GS_MAX(number, 0) * base + digit;
    }
    return number;
}

/* 0 if none stands here. Numeric is no name of Unicode's: it is what the step Digits of `tokenizers` looks for. */
static uint32_t read_class(parser *p) {
    static const struct {
        const char *spelling;
        uint32_t classes;
    } CLASSES[] = {
        {"\\s", GS_SPACE},        {"\\d", GS_DECIMAL},   {"\\w", GS_REGEX_WORD},       {"\\p{L}", GS_LETTER},
        {"\\p{Lu}", GS_UPPER},    {"\\p{Lt}", GS_TITLE}, {"\\p{Ll}", GS_LOWER},        {"\\p{Lm}", GS_MODIFIER},
        {"\\p{Lo}", GS_CASELESS}, {"\\p{M}", GS_MARK},   {"\\p{N}", GS_NUMBER},        {"\\p{P}", GS_PUNCTUATION},
        {"\\p{S}", GS_SYMBOL},    {"\\p{Han}", GS_HAN},  {"\\p{Numeric}", GS_NUMERIC},
    };
    for (int i = 0; i < GS_COUNT(CLASSES); i++)
        if (skips(p, CLASSES[i].spelling)) return CLASSES[i].classes;
    return 0;
}

static bool is_ascii_letter(uint32_t character) { return (character | 0x20) - 'a' < 26; }

/* A character of `syntax` needs a backslash. */
static uint32_t read_character(parser *p, const char *syntax) {
    if (skips(p, "\\t")) return '\t';
    if (skips(p, "\\n")) return '\n';
    if (skips(p, "\\r")) return '\r';
    int32_t character = -1;
    if (skips(p, "\\u")) {
        character = read_number(p, 16, 4);
    } else {
        const bool is_escaped = skips(p, "\\");
        if (!is_at_end(p)) character = gs_utf8_next(p->source, &p->at);
        const bool is_syntax = character >= 0 && character < 0x80 && strchr(syntax, character);
        if (is_escaped ? is_ascii_letter(character) : is_syntax) character = -1;
    }
    if (character < 0) fail(p);
    return GS_MAX(character, 0);
}

static void add_range(parser *p, uint32_t first, uint32_t last) {
    if (p->out->range_count == GS_MAX_RANGES || first > last) fail(p);
    else p->out->ranges[p->out->range_count++] = (gs_character_range){first, last};
}

/* Case is ignored only for single ASCII letters. Two other characters fold to one of them. */
static void add_character(parser *p, uint32_t character) {
    add_range(p, character, character);
    if (!p->ignores_case || !is_ascii_letter(character)) return;
    add_range(p, character ^ 0x20, character ^ 0x20);
    if ((character | 0x20) == 's') add_range(p, LONG_S, LONG_S);
    if ((character | 0x20) == 'k') add_range(p, KELVIN_SIGN, KELVIN_SIGN);
}

static void read_members(parser *p, gs_character_set *set) {
    while (!is_at_end(p) && !gs_has_at(p->source, p->at, "]")) {
        if (skips(p, "&&[^")) {
            set->excluded = read_class(p);
            expect(p, "]");
            return;
        }
        const uint32_t classes = read_class(p);
        set->classes |= classes;
        if (classes) continue;
        const uint32_t first = read_character(p, "[");
        if (!gs_has_at(p->source, p->at, "-]") && skips(p, "-")) add_range(p, first, read_character(p, "["));
        else add_character(p, first);
    }
}

/* Gives its index. Sets that are spelled alike share one. */
static int read_set(parser *p) {
    gs_expression *out = p->out;
    const size_t start = p->at;
    gs_character_set set = {.first_range = out->range_count, .ignores_case = p->ignores_case};
    if (skips(p, "[")) {
        set.is_negated = skips(p, "^");
        read_members(p, &set);
        expect(p, "]");
    } else {
        set.is_negated = skips(p, "\\S");
        set.classes = set.is_negated ? GS_SPACE : read_class(p);
        if (!set.classes) add_character(p, read_character(p, ".^*+?{"));
    }
    set.spelling = gs_slice(p->source, start, p->at);
    set.range_count = out->range_count - set.first_range;
    for (int i = 0; i < out->set_count; i++) {
        if (out->sets[i].ignores_case != set.ignores_case || gs_text_compare(out->sets[i].spelling, set.spelling))
            continue;
        out->range_count = set.first_range;
        return i;
    }
    if (out->set_count == GS_MAX_SETS) fail(p);
    else out->sets[out->set_count++] = set;
    return out->set_count - 1;
}

/* Jumps are relative, so finished instructions can be moved and copied. */
static void insert(parser *p, int at, gs_instruction_kind kind, int argument) {
    gs_expression *out = p->out;
    if (out->instruction_count == GS_MAX_INSTRUCTIONS) fail(p);
    if (p->failed) return;
    memmove(out->instructions + at + 1, out->instructions + at,
            (out->instruction_count++ - at) * sizeof(gs_instruction));
    out->instructions[at] = (gs_instruction){kind, argument};
}

static int here(const parser *p) { return p->out->instruction_count; }

static void append(parser *p, gs_instruction_kind kind, int argument) { insert(p, here(p), kind, argument); }

static void append_copy(parser *p, int start, int length) {
    for (int i = start; i < start + length && !p->failed; i++)
        append(p, p->out->instructions[i].kind, p->out->instructions[i].argument);
}

/* These two act on the instructions from `start` on. */

static void look_ahead(parser *p, int start, gs_instruction_kind kind) {
    append(p, GS_ACCEPT, 0);
    insert(p, start, kind, here(p) - start + 1);
}

static void repeat(parser *p, int start, int least, int most) {
    const int length = here(p) - start, sure = GS_MAX(least, 1);
    for (int i = 1; i < sure; i++) append_copy(p, start, length);
    if (most == UNBOUNDED) append(p, GS_JUMP_OR_NEXT, -length);
    for (int left = most - sure; left > 0 && !p->failed; left--) {
        append(p, GS_NEXT_OR_JUMP, left * (length + 1));
        append_copy(p, start, length);
    }
    if (!least) insert(p, start, GS_NEXT_OR_JUMP, here(p) - start + 1);
}

static void forbid_next(parser *p, int set) {
    append(p, GS_TAKE, set);
    look_ahead(p, here(p) - 1, GS_JUMP_UNLESS_AHEAD);
}

/* x++ is x+(?!x), and x?+ is (?:x|(?!x)). */
static void repeat_possessively(parser *p, int start, int least, int most) {
    if (here(p) != start + 1 || p->out->instructions[start].kind != GS_TAKE) fail(p);
    if (p->failed) return;
    const int set = p->out->instructions[start].argument;
    if (most == UNBOUNDED) {
        repeat(p, start, least, most);
    } else {
        insert(p, start, GS_NEXT_OR_JUMP, 3);
        append(p, GS_JUMP, 4);
    }
    forbid_next(p, set);
}

static void read_repeat(parser *p, int start) {
    int least = 0, most = UNBOUNDED;
    if (skips(p, "{")) {
        least = read_number(p, 10, 3);
        most = skips(p, ",") ? read_number(p, 10, 3) : least;
        expect(p, "}");
        if (least < 0 || (most != UNBOUNDED && most < GS_MAX(least, 1))) fail(p);
        repeat(p, start, least, most);
        return;
    }
    if (skips(p, "?")) most = 1;
    else if (skips(p, "+")) least = 1;
    else if (!skips(p, "*")) return;
    if (skips(p, "+")) repeat_possessively(p, start, least, most);
    else repeat(p, start, least, most);
}

static void read_alternatives(parser *p);

static void read_group(parser *p) {
    const int start = here(p);
    const bool ignored_case = p->ignores_case, is_wanted = skips(p, "?="), is_unwanted = !is_wanted && skips(p, "?!");
    if (skips(p, "?i:")) p->ignores_case = true;
    else skips(p, "?:");
    if (++p->depth > DEEPEST_GROUP) fail(p);
    read_alternatives(p);
    expect(p, ")");
    p->depth--;
    p->ignores_case = ignored_case;
    if (is_wanted || is_unwanted) look_ahead(p, start, is_wanted ? GS_JUMP_IF_AHEAD : GS_JUMP_UNLESS_AHEAD);
}

static void read_sequence(parser *p) {
    while (!is_at_end(p) && !gs_has_at(p->source, p->at, "|") && !gs_has_at(p->source, p->at, ")")) {
        const int start = here(p);
        if (skips(p, "(")) {
            read_group(p);
        } else if (skips(p, "$")) { /* the end of a line */
            parser others = {p->out, .source = gs_text_of("[^\\n]")};
            forbid_next(p, read_set(&others));
            if (others.failed) fail(p);
        } else {
            append(p, GS_TAKE, read_set(p));
        }
        read_repeat(p, start);
    }
}

/* Each alternative but the last ends with a jump, which lands on that of the next. */
static void read_alternatives(parser *p) {
    int last_jump = -1;
    for (bool goes_on = true; goes_on;) {
        const int start = here(p);
        read_sequence(p);
        goes_on = skips(p, "|");
        if (goes_on) insert(p, start, GS_NEXT_OR_JUMP, here(p) - start + 2);
        if (last_jump >= 0 && !p->failed) p->out->instructions[last_jump].argument = here(p) - last_jump;
        last_jump = here(p);
        if (goes_on) append(p, GS_JUMP, 1);
    }
}

bool gs_compile_expression(gs_expression *expression, gs_text source) {
    parser p = {expression, .source = source};
    read_alternatives(&p);
    append(&p, GS_ACCEPT, 0);
    return !p.failed && is_at_end(&p);
}
