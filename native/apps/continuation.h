/* Real generation for the benchmark: the greedy reply to a file's text. Random tokens would leave drafts no chance. */
#pragma once

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "apps/options.h"

enum { LARGEST_FILE = 1 << 22 };

typedef struct {
    int32_t *tokens; /* the caller frees them */
    int32_t count;
} real_prompt;

typedef struct {
    const gs_model *model;
    gs_context *context;
    int32_t token; /* the next to append */
    float *logits;
    gs_drafts before;
} continuation;

/* Drops a byte order mark and the CR of each CRLF. Returns the new length. */
static size_t clean(char *text, size_t length) {
    size_t kept = 0;
    for (size_t i = strncmp(text, "\xEF\xBB\xBF", 3) ? 0 : 3; i < length; i++)
        if (text[i] != '\r' || text[i + 1] != '\n') text[kept++] = text[i];
    return kept;
}

static real_prompt read_prompt(const gs_model *model, const char *path) {
    char *text = allocate(LARGEST_FILE + 1, 1);
    FILE *file = open_to_read(path);
    size_t length = file ? fread(text, 1, LARGEST_FILE + 1, file) : 0;
    if (!file || ferror(file)) die("%s: %s. Give -f a text file.", path, strerror(errno));
    fclose(file);
    if (length > LARGEST_FILE) die("%s: has more than %d bytes. Give a shorter prompt.", path, LARGEST_FILE);
    if (memchr(text, 0, length)) die("%s: is not UTF-8 text. Save it as that.", path);
    length = clean(text, length);
    if (!length) die("%s: is empty. Give -f a file with a prompt.", path);
    real_prompt prompt = {allocate(4 * length + 2, sizeof *prompt.tokens)};
    prompt.count = gs_tokenize(model, text, length, GS_ADD_SPECIAL | GS_PARSE_SPECIAL, prompt.tokens, 4 * length + 2);
    if (prompt.count <= 0) die("%s: %s", path, prompt.count ? gs_error() : "has no tokens. Give some text.");
    free(text);
    return prompt;
}

/* Appends all of the prompt but its last token. A later repetition runs only a few again, which also resets the rates
 * of acceptance that the last one taught. */
static continuation start_continuation(const gs_model *model, gs_context *context, const real_prompt *prompt) {
    enum { REPEATED = 2 };
    const int32_t end = prompt->count - 1;
    const int32_t kept = end > REPEATED && gs_reused_length(context, 0, 0) ? end - REPEATED : 0;
    require(gs_truncate(context, 0, kept));
    gs_input *inputs = allocate(end - kept, sizeof *inputs);
    for (int32_t i = kept; i < end; i++) inputs[i - kept].token = prompt->tokens[i];
    require(gs_eval(context, inputs, end - kept, NULL));
    free(inputs);
    continuation reply = {model, context, prompt->tokens[end],
                          allocate(gs_model_property(model, GS_VOCAB_SIZE), sizeof *reply.logits)};
    require(gs_sequence_drafts(context, 0, &reply.before));
    return reply;
}

/* Returns the number of tokens that it picked, with the one that ended the reply. */
static int32_t continue_greedily(continuation *reply, int32_t most) {
    gs_sampling greedy = GS_SAMPLING_DEFAULTS;
    greedy.temperature = 0;
    int32_t count = 0;
    do {
        require(gs_eval(reply->context, &(gs_input){reply->token, 0, true}, 1, reply->logits));
        reply->token = gs_sample(&greedy, reply->logits, gs_model_property(reply->model, GS_VOCAB_SIZE), NULL, 0);
        require(reply->token >= 0);
    } while (++count < most && !(gs_token_flags(reply->model, reply->token) & GS_TOKEN_END));
    return count;
}

/* Returns the reply's own counts. */
static gs_drafts end_continuation(continuation *reply) {
    gs_drafts after;
    require(gs_sequence_drafts(reply->context, 0, &after));
    free(reply->logits);
    return (gs_drafts){-1, after.drafted - reply->before.drafted, after.accepted - reply->before.accepted};
}
