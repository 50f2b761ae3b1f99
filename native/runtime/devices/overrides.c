#include "runtime/devices/overrides.h"

#include <stdio.h>

#include "base/error.h"
#include "base/numbers.h"

enum { PATTERN_BYTES = 4096, NAME_BYTES = 256 };

static char *trimmed(char *text) {
    for (char *end = text + strlen(text); end > text && end[-1] == ' ';) *--end = 0;
    return text + strspn(text, " ");
}

/* A pattern may hold a comma, as in {1,2}, so only one after the = ends a rule. */
bool gs_parse_rules(const char *text, gs_rules *rules, gs_arena *arena) {
    if (!text) return true;
    char *rest = gs_arena_alloc(arena, strlen(text) + 1, 1);
    if (!rest) return false;
    strcpy(rest, text);
    while (true) {
        rest += strspn(rest, ";, ");
        if (!*rest) return true;
        char *pattern = rest, *equals = rest + strcspn(rest, "=;");
        if (*equals != '=' || equals == pattern)
            return gs_fail("the -ot rule \"%.*s\" is not PATTERN=BUFFER. Give one such as exps=CPU.",
                           (int)strcspn(rest, ";"), rest);
        if (rules->count == GS_MAX_RULES || equals - pattern >= PATTERN_BYTES)
            return gs_fail("-ot takes up to %d rules, each under %d bytes. Use wider patterns.", GS_MAX_RULES,
                           PATTERN_BYTES);
        rest = equals + strcspn(equals, ";,");
        if (*rest) *rest++ = 0;
        *equals = 0;
        rules->all[rules->count++] = (gs_rule){trimmed(pattern), trimmed(equals + 1)};
    }
}

/* llama.cpp's patterns are ECMAScript's. POSIX's lack two forms that are common in them: \d and (?:. */
static void to_posix(const char *pattern, char *out) {
    for (bool in_brackets = false; *pattern;) {
        const bool is_digit = !strncmp(pattern, "\\d", 2), is_group = !in_brackets && !strncmp(pattern, "(?:", 3);
        const int length = is_group ? 3 : *pattern == '\\' && pattern[1] ? 2 : 1;
        if (is_digit) out += sprintf(out, "%s", in_brackets ? "0-9" : "[0-9]");
        else out += sprintf(out, "%.*s", is_group ? 1 : length, pattern);
        in_brackets = *pattern == '[' || (in_brackets && *pattern != ']');
        pattern += length;
    }
}

static int match_file(const gs_regex *pattern, const gs_rule *rule, const gs_gguf *file, const gs_rule **matches) {
    if (!file) return 0;
    int count = 0;
    for (size_t i = 0; i < file->tensor_count; i++) {
        char name[NAME_BYTES];
        const gs_text own = file->tensors[i].name;
        snprintf(name, sizeof name, "%.*s", (int)GS_MIN(own.length, NAME_BYTES - 1), own.bytes);
        if (!gs_regex_occurs(pattern, name)) continue;
        if (!matches[i]) matches[i] = rule;
        count++;
    }
    return count;
}

bool gs_match_rules(const gs_rules *rules, const gs_gguf *const files[2], const gs_rule **const matches[2]) {
    for (const gs_rule *rule = rules->all; rule < rules->all + rules->count; rule++) {
        char posix[3 * PATTERN_BYTES] = "", cause[128];
        to_posix(rule->pattern, posix);
        gs_regex *pattern = gs_regex_create(posix, cause, sizeof cause);
        if (!pattern)
            return gs_fail("the -ot pattern \"%.200s\" cannot be used: %s. Give an extended regular expression.",
                           rule->pattern, cause);
        const int count =
            match_file(pattern, rule, files[0], matches[0]) + match_file(pattern, rule, files[1], matches[1]);
        gs_regex_free(pattern);
        if (!count)
            return gs_fail("%s: the -ot pattern \"%.200s\" matches no tensor. `ggsmith inspect` lists their names.",
                           files[0]->path, rule->pattern);
    }
    return true;
}
