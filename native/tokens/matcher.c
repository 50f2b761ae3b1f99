#include "tokens/matcher.h"

#include "tokens/expression.h"
#include "tokens/tables.h"
#include "tokens/unicode.h"

enum { MAX_SYMBOLS = 64, MAX_RUNS = 8192, MAX_STATES = 8192 };
enum { MAX_WORK = 1 << 27 }; /* states * symbols * instructions, which bounds the time that loading takes */
enum { ACCEPTS = -1, FAILS = -2, UNDECIDED = -3 }; /* in place of an instruction */

typedef struct {
    gs_expression expression;
    uint64_t symbol_sets[MAX_SYMBOLS]; /* a bit for each set that has the symbol */
    int16_t row[GS_MAX_INSTRUCTIONS];  /* of the state that is being worked out */
    gs_names states;                   /* by the bytes of their rows */
    int state_count;
} construction;

/* A bit for each set that has the character. Lowers *end to the first character for which that may differ. */
static uint64_t sets_of(const gs_expression *e, uint32_t character, uint32_t *end) {
    const uint32_t classes = gs_class_of_run(character, end);
    uint64_t bits = 0;
    for (int i = 0; i < e->set_count; i++) {
        const gs_character_set *set = &e->sets[i];
        bool is_listed = classes & set->classes;
        for (int k = set->first_range; k < set->first_range + set->range_count; k++) {
            const gs_character_range range = e->ranges[k];
            if (character > range.last) continue;
            is_listed |= character >= range.first;
            *end = GS_MIN(*end, character < range.first ? range.first : range.last + 1);
        }
        if ((is_listed && !(classes & set->excluded)) != set->is_negated) bits |= (uint64_t)1 << i;
    }
    return bits;
}

static bool find_symbols(gs_matcher *m, construction *c) {
    for (uint32_t character = 0, end; character < GS_CHARACTER_COUNT; character = end) {
        const uint64_t sets = sets_of(&c->expression, character, &end);
        int symbol = 0;
        while (symbol < m->symbol_count && c->symbol_sets[symbol] != sets) symbol++;
        if (symbol == MAX_SYMBOLS || m->run_count == MAX_RUNS) return false;
        if (symbol == m->symbol_count) c->symbol_sets[m->symbol_count++] = sets;
        const bool goes_on = m->run_count && (int)(m->symbol_runs[m->run_count - 1] & GS_RUN_VALUE) == symbol;
        if (!goes_on) m->symbol_runs[m->run_count++] = character << GS_RUN_BITS | symbol;
    }
    for (int i = 0; i < GS_COUNT(m->ascii_symbols); i++)
        m->ascii_symbols[i] = (uint8_t)gs_value_in_runs(m->symbol_runs, m->run_count, i);
    return true;
}

/* Fills in the row's entry for one instruction, at a character of those sets. `later` is the row past that character.
 */
static int decide(construction *c, int at, uint64_t sets, const int16_t *later) {
    if (c->row[at] != UNDECIDED) return c->row[at];
    c->row[at] = FAILS; /* for a repeat that comes back here without taking a character */
    const gs_instruction instruction = c->expression.instructions[at];
    const int next = at + 1, far = at + instruction.argument;
    int outcome = FAILS;
    switch (instruction.kind) {
    case GS_TAKE:
        if ((sets >> instruction.argument & 1) && later[next] != FAILS) outcome = next;
        break;
    case GS_NEXT_OR_JUMP:
    case GS_JUMP_OR_NEXT:
        outcome = decide(c, instruction.kind == GS_NEXT_OR_JUMP ? next : far, sets, later);
        if (outcome == FAILS) outcome = decide(c, instruction.kind == GS_NEXT_OR_JUMP ? far : next, sets, later);
        break;
    case GS_JUMP: outcome = decide(c, far, sets, later); break;
    case GS_JUMP_IF_AHEAD:
    case GS_JUMP_UNLESS_AHEAD:
        if ((decide(c, next, sets, later) != FAILS) == (instruction.kind == GS_JUMP_IF_AHEAD))
            outcome = decide(c, far, sets, later);
        break;
    case GS_ACCEPT: outcome = ACCEPTS;
    }
    c->row[at] = (int16_t)outcome;
    return outcome;
}

/* The state at a character of those sets, which is added if it is new. -1 if there is no room for that. */
static int find_state(gs_matcher *m, construction *c, gs_gguf *file, uint64_t sets, const int16_t *later) {
    const int count = c->expression.instruction_count;
    for (int i = 0; i < count; i++) c->row[i] = UNDECIDED;
    for (int i = count - 1; i >= 0; i--) decide(c, i, sets, later);
    const size_t bytes = count * sizeof *c->row;
    const int32_t known = gs_find_token(&c->states, (gs_text){(const char *)c->row, bytes});
    if (known != GS_NO_TOKEN) return known;
    int16_t *row = c->state_count < MAX_STATES ? gs_gguf_alloc(file, bytes, 1) : NULL;
    if (!row) return -1;
    m->onward[c->state_count] = memcpy(row, c->row, bytes);
    gs_name_token(&c->states, (gs_text){(const char *)row, bytes}, c->state_count);
    return c->state_count++;
}

static bool find_all_states(gs_matcher *m, construction *c, gs_gguf *file) {
    if (find_state(m, c, file, 0, NULL) < 0) return false; /* no set has the text's end */
    for (int state = 0; state < c->state_count; state++) {
        if (state * m->symbol_count * c->expression.instruction_count > MAX_WORK) return false;
        for (int symbol = 0; symbol < m->symbol_count; symbol++) {
            const int earlier = find_state(m, c, file, c->symbol_sets[symbol], m->onward[state]);
            if (earlier < 0) return false;
            m->earlier[state * MAX_SYMBOLS + symbol] = (uint16_t)earlier;
        }
    }
    return true;
}

bool gs_build_matcher(gs_matcher *m, gs_gguf *file, gs_text pattern) {
    construction *c = gs_gguf_alloc(file, 1, sizeof *c);
    if (!c) return false;
    c->states.mask = gs_table_mask(MAX_STATES);
    c->states.slots = gs_gguf_alloc(file, c->states.mask + 1, sizeof(gs_name));
    m->symbol_runs = gs_gguf_alloc(file, MAX_RUNS, sizeof *m->symbol_runs);
    m->earlier = gs_gguf_alloc(file, MAX_STATES * MAX_SYMBOLS, sizeof *m->earlier);
    m->onward = gs_gguf_alloc(file, MAX_STATES, sizeof *m->onward);
    if (file->failed) return false;
    if (gs_compile_expression(&c->expression, pattern) && find_symbols(m, c) && find_all_states(m, c, file))
        return true;
    return gs_gguf_fail(file, "the pre-tokenizer's pattern \"%.*s\" is not supported." GS_REMEDY_DAMAGED,
                        GS_SHOW(pattern));
}

void gs_find_states(const gs_matcher *m, gs_text text, uint16_t *states) {
    uint16_t state = states[text.length] = 0;
    for (size_t at = text.length; at-- > 0;) {
        const uint8_t byte = text.bytes[at];
        if (gs_continues_character(text.bytes[at])) continue;
        const int symbol = byte < 0x80
                               ? m->ascii_symbols[byte]
                               : gs_value_in_runs(m->symbol_runs, m->run_count, gs_utf8_next(text, &(size_t){at}));
        state = states[at] = m->earlier[state * MAX_SYMBOLS + symbol];
    }
}

bool gs_match(const gs_matcher *m, gs_text text, const uint16_t *states, size_t *at) {
    int instruction = m->onward[states[*at]][0];
    while (instruction >= 0) {
        gs_utf8_next(text, at);
        instruction = m->onward[states[*at]][instruction];
    }
    return instruction == ACCEPTS;
}
