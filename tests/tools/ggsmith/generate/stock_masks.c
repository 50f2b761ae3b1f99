/* Prints the tokens that stock llama.cpp allows at each step of a reply, as a line of 0s and 1s.

   The arguments are a model, and then pairs of a grammar and a reply's token ids. A grammar that llama.cpp refuses
   prints "refused". An empty line ends each reply. */

#include <llama.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

static void print_masks(struct llama_sampler *grammar, const char *reply, llama_token_data *tokens, int count) {
    for (;;) {
        for (int id = 0; id < count; id++) tokens[id] = (llama_token_data){.id = id};
        llama_sampler_apply(grammar, &(llama_token_data_array){.data = tokens, .size = (size_t)count});
        for (int id = 0; id < count; id++) putchar(isinf(tokens[id].logit) ? '0' : '1');
        putchar('\n');
        char *rest;
        const llama_token next = (llama_token)strtol(reply, &rest, 10);
        if (rest == reply || isinf(tokens[next].logit)) return;
        llama_sampler_accept(grammar, next);
        reply = rest;
    }
}

int main(int argc, char **argv) {
    struct llama_model_params params = llama_model_default_params();
    params.vocab_only = true;
    struct llama_model *model = llama_model_load_from_file(argv[1], params);
    if (!model) return 1;
    const struct llama_vocab *vocab = llama_model_get_vocab(model);
    const int count = llama_vocab_n_tokens(vocab);
    llama_token_data *tokens = calloc((size_t)count, sizeof *tokens);
    for (int i = 2; i + 1 < argc; i += 2) {
        struct llama_sampler *grammar = llama_sampler_init_grammar(vocab, argv[i], "root");
        if (grammar) print_masks(grammar, argv[i + 1], tokens, count);
        else puts("refused");
        putchar('\n');
        llama_sampler_free(grammar);
    }
    return 0;
}
