/* libggsmith: runs GGUF language models.
 *
 * A call that fails returns NULL, false or -1, and gs_error() says why. No input makes the library exit.
 * A model may be shared between threads. A context serves one call at a time, in the process that made it.
 * Option structs start with their own size, so that they can grow: begin from the GS_*_DEFAULTS initializer. Fields
 * that a program's header lacks take their defaults. Those that the library lacks must be 0, their default. */
#ifndef GGSMITH_H
#define GGSMITH_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#ifdef __GNUC__
#define GS_API __attribute__((visibility("default")))
#else
#define GS_API
#endif

/* Limits. A later release may raise them. */
enum {
    GS_MAX_THREADS = 1024,
    GS_MAX_SEQUENCES = 256,   /* in a context */
    GS_MAX_CONTEXT = 1 << 24, /* tokens in a sequence */
    GS_MAX_PIXELS = 1 << 26,  /* of a picture */
    GS_MAX_PARTS = 4096,      /* files of a split model */
    GS_MAX_VOCAB = 1 << 22,
    GS_MAX_MERGE_BYTES = 4096, /* of one merge of a BPE tokenizer */
    GS_MAX_ADDED_TOKEN_BYTES = 255,
    GS_MAX_LAYERS = 1024,
    GS_MAX_WIDTH = 1 << 18, /* of an embedding, and of a feed-forward part */
    GS_MAX_HEADS = 1024,
    GS_MAX_HEAD_SIZE = 512, /* of a head's values. Its keys may be twice as long */
    GS_MAX_EXPERTS = 1024,
    GS_MAX_VIEW_SIDE = 4096, /* pixels along the square that a vision tower sees */
    GS_MAX_PATCH_SIDE = 64,
    GS_MAX_POOLING = 16,  /* patches along the square that becomes one token */
    GS_MAX_CROPS = 64,    /* of a picture in Gemma 3's pan and scan */
    GS_MAX_BUDGET = 4096, /* tokens of a picture in Gemma 4 */
    GS_MAX_GRIDS = 64,    /* that LLaVA 1.6 chooses from */
    GS_MAX_SLICES = 64,   /* of a picture in MiniCPM-V */
    GS_MAX_QUERIES = 512, /* of a resampler */
    GS_MAX_DRAFT = 64,    /* tokens */
    GS_MAX_ADAPTERS = 64, /* in a context */
    GS_MAX_RANK = 4096,   /* of all the adapters of one matrix */
};

/* The library and this machine */

GS_API const char *gs_version(void);

/* The calling thread's last failure, valid until its next one. */
GS_API const char *gs_error(void);

/* The CPU variant in use: the best one present that this CPU runs, or the one that GGSMITH_VARIANT names. */
GS_API const char *gs_variant(void);

GS_API int32_t gs_default_threads(void);

/* JSON text, as `ggsmith info --json` and `ggsmith inspect --json` print it. Release it with gs_free. */
GS_API char *gs_describe_system(void);
GS_API char *gs_describe_file(const char *path);
/* The same for the pre-tokenizers that tokenizer.ggml.pre may name, and their patterns. */
GS_API char *gs_describe_pre_tokenizers(void);
GS_API void gs_free(char *description);

/* Models */

typedef struct gs_model gs_model;

/* Maps a GGUF file, or the parts of a split one from its first. The files must not change while the model is open.
 * A file with only a vocabulary opens too, for its tokens. */
GS_API gs_model *gs_model_open(const char *path);
GS_API void gs_model_close(gs_model *model);

/* Names the file's keys that this library does not know, or a part that the file lacks, or is NULL. It lives as long as
 * the model. */
GS_API const char *gs_model_warning(const gs_model *model);

typedef enum {
    GS_VOCAB_SIZE = 0,
    GS_TRAINED_CONTEXT = 1,
    GS_PARAMETER_COUNT = 2,
    GS_WEIGHT_BYTES = 3,
    GS_BOS_TOKEN = 4,    /* -1 when the model has none */
    GS_EOS_TOKEN = 5,    /* likewise */
    GS_ADDS_SPACE = 6,   /* 1 if tokenizing puts a space before a text */
    GS_WIDTH = 7,        /* values in a token's embedding */
    GS_PURPOSE = 8,      /* a gs_purpose */
    GS_VECTOR_WIDTH = 9, /* values in a text's vector; 0 unless the model embeds */
    GS_TEXT_LIMIT = 10,  /* tokens of a text, to which an embedder or a reranker cuts it; 0 for a generator */
} gs_property;

/* A model serves one of gs_eval, gs_embed and gs_rerank. The other two refuse it. */
typedef enum { GS_GENERATES = 0, GS_EMBEDS = 1, GS_RERANKS = 2 } gs_purpose;

/* Fails for a model of another purpose, with a message that names the call and the command for it. */
GS_API bool gs_check_purpose(const gs_model *model, gs_purpose wanted);

GS_API int64_t gs_model_property(const gs_model *model, gs_property property);

/* The model's steps as JSON, for ggsmith's own calibration. Its fields may change. Release it with gs_free. */
GS_API char *gs_describe_plan(const gs_model *model);

/* A string in the file's metadata, or NULL. It lives as long as the model and has no terminating zero. */
GS_API const char *gs_model_string(const gs_model *model, const char *key, size_t *length);

/* Tokens */

enum {
    GS_ADD_SPECIAL = 1,   /* add the BOS and EOS tokens that the model asks for */
    GS_PARSE_SPECIAL = 2, /* read text such as <|im_end|> as the control token */
    GS_PARSE_ESCAPES = 4, /* drop each byte 0xFF, and keep a control token that follows one as text */
};

/* Writes the ids of UTF-8 text and returns their count. A capacity of 4 * length + 2 is enough, unless a normalizer
 * makes many characters of one. */
GS_API int64_t gs_tokenize(const gs_model *model, const char *text, size_t length, uint32_t flags, int32_t *ids,
                           size_t capacity);

/* A token's bytes, which may be part of a character. They live as long as the model, with no terminating zero. */
GS_API const char *gs_token_bytes(const gs_model *model, int32_t token, size_t *length);

enum {
    GS_TOKEN_CONTROL = 1, /* markup or padding, not text to show */
    GS_TOKEN_END = 2,     /* ends generation */
};

GS_API uint32_t gs_token_flags(const gs_model *model, int32_t token);

/* Placements: which weights are on a GPU */

typedef struct gs_placement gs_placement;
typedef struct gs_projector gs_projector;

/* Layers above 0, or a device's name in either string, demand that device. Without a demand, a GPU is used if there is
 * one, and the CPU takes over if it cannot be. */
typedef struct {
    size_t size;
    int32_t gpu_layers;    /* the last ones. More than there are, or -1, is the whole model */
    const char *device;    /* a name from gs_describe_system, or "CPU"; NULL is the first GPU */
    const char *overrides; /* PATTERN=BUFFER;... as -ot takes them, or NULL */
} gs_placement_options;

#define GS_PLACEMENT_DEFAULTS {sizeof(gs_placement_options), -1, NULL, NULL}

/* Copies weights to the device. The projector may be NULL, and NULL options are the defaults. The model and the
 * projector must outlive the placement. Contexts may share it, in the process that made it. */
GS_API gs_placement *gs_place(const gs_model *model, const gs_projector *projector,
                              const gs_placement_options *options);
GS_API void gs_placement_free(gs_placement *placement);

/* LoRA adapters */

typedef struct gs_adapter gs_adapter;

/* Maps an adapter's GGUF file, and refuses one that is not this model's. The model must outlive it. Threads may share
 * it. A context copies what it needs, so an adapter may be closed once its contexts are made. */
GS_API gs_adapter *gs_adapter_open(const gs_model *model, const char *path);
GS_API void gs_adapter_close(gs_adapter *adapter);

typedef struct {
    const gs_adapter *adapter;
    float scale; /* 1 is as it was trained */
} gs_scaled_adapter;

/* Contexts: threads, working memory and the KV cache of one or more sequences */

typedef struct gs_context gs_context;

typedef struct {
    size_t size;
    int32_t length;                    /* tokens per sequence; 0 is the model's trained length, up to 32,768 */
    int32_t sequences;                 /* independent texts that can share a batch */
    int32_t threads;                   /* 0 is gs_default_threads() */
    const gs_placement *placement;     /* NULL runs everything on the CPU */
    const char *key_type, *value_type; /* of the KV cache: "f16", "q8_0" or "f32"; NULL is "f16" */
    const gs_scaled_adapter *adapters; /* their updates add up. Contexts with different ones may share a placement */
    size_t adapter_count;
    const char *spec_type;   /* the sources of drafts: "ngram-simple", "draft-simple" or "draft-mtp", with commas */
    const char *draft_model; /* the GGUF file for "draft-simple", which it implies. The context opens it */
    int32_t longest_draft;   /* in tokens; 0 suits the model */
    int32_t shortest_draft;  /* so many are checked even where they are not expected to pay */
} gs_context_options;

#define GS_CONTEXT_DEFAULTS {sizeof(gs_context_options), 0, 1, 0, NULL, NULL, NULL, NULL, 0, NULL, NULL, 0, 0}

/* The model and the placement must outlive the context. NULL options are the defaults. */
GS_API gs_context *gs_context_create(const gs_model *model, const gs_context_options *options);
GS_API void gs_context_free(gs_context *context);
GS_API int32_t gs_context_length(const gs_context *context);

/* The device that runs some or all of the text model, or "CPU". */
GS_API const char *gs_context_device(const gs_context *context);

/* Why the CPU took over from a GPU that was not demanded, or NULL. Encoding a picture can add one. */
GS_API const char *gs_context_warning(const gs_context *context);

typedef struct {
    int32_t token;
    int32_t sequence;
    bool wants_logits;
} gs_input;

/* Appends each input to its sequence. `logits` gets one row of GS_VOCAB_SIZE floats for each input that wants them,
 * in order. Logits that are not finite are a failure. A failed call changes no sequence. */
GS_API bool gs_eval(gs_context *context, const gs_input *inputs, size_t count, float *logits);

/* Forgets all but the first `length` tokens of a sequence. A layer with a window keeps only its latest tokens, and a
 * recurrent one only its latest state, so the sequence's next call may first compute some of the remaining ones again.
 */
GS_API bool gs_truncate(gs_context *context, int32_t sequence, int32_t length);

/* How many of a sequence's tokens are not computed again when `added` more are appended. -1 for a bad sequence. */
GS_API int32_t gs_reused_length(const gs_context *context, int32_t sequence, size_t added);

/* Replaces the sequence `to` by the first `length` tokens of another, without computing them. It then goes on as `from`
 * would after gs_truncate. Bad arguments change nothing, and any other failure leaves `to` empty. */
GS_API bool gs_copy_sequence(gs_context *context, int32_t from, int32_t to, int32_t length);

/* Speculative decoding. In a context with a source of drafts, a gs_eval that gives each of its sequences one token, and
 * wants all their logits, may also run a draft of the next tokens. While later inputs follow that draft, their logits
 * are ready. No call gives another result for it. */
typedef struct {
    int32_t next;              /* the token whose logits are ready, or -1. Append it before the other sequences' next */
    int64_t drafted, accepted; /* tokens, since the context was made */
} gs_drafts;

GS_API bool gs_sequence_drafts(const gs_context *context, int32_t sequence, gs_drafts *drafts);

/* Embedders and rerankers. Their context's length is the most tokens in a text, by default the model's own limit. Its
 * sequences and cache types do not matter. */

typedef struct {
    const char *text; /* UTF-8 */
    size_t length;
} gs_string;

/* Give at most one of the two. With neither, the model's default prompt is used, if it has one. */
typedef struct {
    size_t size;
    const char *prompt_name; /* of one of the model's prompts, such as "query" */
    const char *prompt;      /* a text of your own, which may be empty */
} gs_embedding_options;

#define GS_EMBEDDING_DEFAULTS {sizeof(gs_embedding_options), NULL, NULL}

typedef struct {
    int32_t tokens;  /* that the model read, with the prompt, the query and special tokens */
    int32_t dropped; /* those more that were cut off, since the text was too long */
} gs_text_count;

/* Writes GS_VECTOR_WIDTH floats for each text. Short texts share a batch, so give many at once. NULL options are the
 * defaults. `counts` gets one for each text, unless it is NULL. */
GS_API bool gs_embed(gs_context *context, const gs_string *texts, size_t count, const gs_embedding_options *options,
                     float *vectors, gs_text_count *counts);

/* The same for texts as token ids, one text after another. Nothing is added to a text, and one too long is refused. */
GS_API bool gs_embed_tokens(gs_context *context, const int32_t *ids, const int32_t *lengths, size_t count,
                            float *vectors);

/* As gs_embed, with one score for each document. A higher one is a better answer to the query. */
GS_API bool gs_rerank(gs_context *context, const gs_string *query, const gs_string *documents, size_t count,
                      const gs_embedding_options *options, float *scores, gs_text_count *counts);

/* Pictures */

/* Maps a projector file, and refuses one that is not this model's. The model must outlive it. Threads may share it. */
GS_API gs_projector *gs_projector_open(const gs_model *model, const char *path);
GS_API void gs_projector_close(gs_projector *projector);
GS_API const char *gs_projector_warning(const gs_projector *projector); /* as gs_model_warning */

/* False if the tokens of a view see each other in the text model, as Gemma's do. A call that appends some of them then
 * computes them all, so cut prompts elsewhere. Above 512 of them, a context's placement must have the projector. */
GS_API bool gs_projector_is_causal(const gs_projector *projector);

enum { GS_IMAGE_TOKEN = -1 };

/* A picture of any size. The library resizes it as the model's own processor does. */
typedef struct {
    int32_t width, height;
    const uint8_t *rgb; /* [height][width][3] */
} gs_bitmap;

/* The tower sees an overview of a picture, and in some families tiles of it too. */
typedef struct {
    int32_t tokens;                  /* in all, without the text that the family puts around them */
    int32_t columns, rows;           /* of the overview's tokens */
    int32_t tile_columns, tile_rows; /* 0 without tiles */
    int32_t overview_width, overview_height, tile_width, tile_height; /* in pixels */
} gs_image_shape;

/* Needs no pixels, and does no work. */
GS_API bool gs_measure_image(const gs_projector *projector, int32_t width, int32_t height, gs_image_shape *shape);

/* The tower's input: normalized [3][height][width] of the overview, and then of each tile, row by row. */
GS_API bool gs_prepare_image(const gs_projector *projector, const gs_bitmap *image, float *pixels);

/* Its output: [tokens][GS_WIDTH], in the prompt's order. It uses the context's threads, and changes no sequence. */
GS_API bool gs_encode_image(gs_context *context, const gs_projector *projector, const gs_bitmap *image,
                            float *embeddings);

#define GS_MEDIA_MARKER "<__media__>"

typedef struct {
    size_t size;
    const char *text; /* with one marker for each image, in order */
    size_t length;
    uint32_t flags; /* as for gs_tokenize, but GS_PARSE_SPECIAL is always on. An escape keeps a marker as text too */
    const gs_bitmap *images;
    size_t image_count;
} gs_prompt;

#define GS_PROMPT_DEFAULTS {sizeof(gs_prompt), NULL, 0, GS_ADD_SPECIAL, NULL, 0}

/* Writes the ids, with GS_IMAGE_TOKEN for each token of a picture, and returns their count. NULL ids only counts. */
GS_API int64_t gs_tokenize_prompt(const gs_projector *projector, const gs_prompt *prompt, int32_t *ids,
                                  size_t capacity);

/* Appends the prompt to a sequence, which gs_eval can continue. `logits` gets the rows of the last `wanted` tokens. */
GS_API bool gs_eval_prompt(gs_context *context, const gs_projector *projector, int32_t sequence,
                           const gs_prompt *prompt, size_t wanted, float *logits);

/* The same for its tokens from `first` up to `end`. Only the views of a picture that those need are encoded. */
GS_API bool gs_eval_prompt_part(gs_context *context, const gs_projector *projector, int32_t sequence,
                                const gs_prompt *prompt, size_t first, size_t end, size_t wanted, float *logits);

/* A picture at the tower's size, and those of its tokens that have been encoded. With it a caller can free a large
 * bitmap early, and do other work between two views. It serves one call at a time. */
typedef struct gs_views gs_views;

/* Resizes the picture. It needs no context, and keeps no pointer into the bitmap. */
GS_API gs_views *gs_views_create(const gs_projector *projector, const gs_bitmap *image);
GS_API void gs_views_free(gs_views *views);

/* Encodes at most one view, and appends the picture's tokens from `first` on, as far as they are ready and up to `end`.
 * Returns the index of the next token to append, which is above `first`. If that is `end`, and `logits` is not NULL, it
 * gets the last token's row. The ids around the picture's tokens come from gs_tokenize_prompt, and go to gs_eval. */
GS_API int32_t gs_eval_views(gs_context *context, gs_views *views, int32_t sequence, int32_t first, int32_t end,
                             float *logits);

/* Sampling. The stages run in the order of these fields. */

typedef struct {
    size_t size;
    float repeat_penalty;  /* 1 is off */
    int32_t repeat_last_n; /* how far back the penalty looks; -1 is the whole history */
    int32_t top_k;         /* 0 is off */
    float top_p;           /* 1 is off */
    float min_p;           /* 0 is off */
    float temperature;     /* 0 is greedy */
    uint64_t seed;
} gs_sampling;

#define GS_SAMPLING_DEFAULTS {sizeof(gs_sampling), 1.0f, 64, 40, 0.95f, 0.05f, 0.8f, 0}

/* Sets the fields for which the model's file has a default, in general.sampling.*, and leaves the others. */
GS_API bool gs_model_sampling(const gs_model *model, gs_sampling *sampling);

/* Picks the token that follows `history`. The draw depends only on the seed and the history's length, so a
 * sequence repeats whatever else is sampled in between. */
GS_API int32_t gs_sample(const gs_sampling *sampling, const float *logits, int32_t vocab_size, const int32_t *history,
                         size_t history_length);

/* Quantizing */

/* Encodes `count` values, a whole number of blocks. Types are GGUF's numbers; the source is F32 (0), F16 (1) or
 * BF16 (30). Every variant gives the same bytes. Fails on a value that is not finite or that the target cannot hold.
 * It takes about 100 KB of the caller's stack, and 200 KB for a codebook type. */
GS_API bool gs_quantize(int32_t source_type, const void *source, size_t count, int32_t target_type, void *target);

/* The same for rows of `columns` values, whose errors count by the column's importance. Its mean should be near 1. */
GS_API bool gs_quantize_weighted(int32_t source_type, const void *source, size_t count, int32_t target_type,
                                 void *target, const float *importance, size_t columns);

/* The same with error feedback, for rows of one block of n values, which become those that the blocks hold. It rounds
 * the columns in the given order, and adds shares[i * n + j] of the error of column i to each column j that is left. A
 * codebook type, IQ1_S to IQ3_S, has an order of its own: 32 columns at a time, from the last to the first. */
GS_API bool gs_quantize_with_feedback(int32_t type, float *values, size_t count, void *blocks, const float *importance,
                                      const float *shares, const uint8_t *order);

/* Keeps the scales that the blocks have, and gives them the codes that come nearest to these values. Fails for the
 * codebook and the ternary types. */
GS_API bool gs_round_onto(int32_t type, const float *values, size_t count, void *blocks);

#ifdef __cplusplus
}
#endif
#endif
