/* Every pre-tokenizer that tokenizer.ggml.pre may name. The converter reads this table too, and writes the first name
 * of the first row that fits. expression.h has the syntax of the patterns. */
#include "base/json.h"
#include "base/numbers.h"
#include "ggsmith.h"
#include "tokens/splitter.h"

#define CONTRACTION "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
#define BEFORE_WORD "[^\\r\\n\\p{L}\\p{N}]?"
#define WORD BEFORE_WORD "\\p{L}+"
#define EACH_DIGIT "\\p{Numeric}"
#define THREE_DIGITS "\\p{N}{1,3}"
#define DIGITS_FROM_RIGHT(digit, end) digit "{1,3}(?=(?:" digit "{3})*(?!" end "))"
#define SYMBOLS " ?[^\\s\\p{L}\\p{N}]+"
#define BLANKS "\\s+(?!\\S)|\\s+"
#define SPACES "\\s*[\\r\\n]+|" BLANKS
#define REST SYMBOLS "[\\r\\n]*|" SPACES
#define REST_WITH_SLASH SYMBOLS "[\\r\\n/]*|" SPACES
#define HAN_OR_KANA "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"
#define HAN_OR_HANGUL "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"

/* Words that end where a capital follows a small letter. */
#define UPPER(but) "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}" but "]"
#define LOWER(but) "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}" but "]"
#define BY_CASE(but, after)                                                                                            \
    BEFORE_WORD UPPER(but) "*" LOWER(but) "+" after "|" BEFORE_WORD UPPER(but) "+" LOWER(but) "*" after
#define CONTRACTED_BY_CASE BY_CASE("", CONTRACTION "?")

#define GPT2 "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+|" SYMBOLS "|" BLANKS
#define LLAMA3 CONTRACTION "|" WORD "|" THREE_DIGITS "|" REST
#define QWEN2 CONTRACTION "|" WORD "|\\p{N}|" REST
#define TEKKEN BY_CASE("", "") "|\\p{N}|" REST_WITH_SLASH
#define GPT4O CONTRACTED_BY_CASE "|" THREE_DIGITS "|" REST_WITH_SLASH
#define BLOOM " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
#define DEEPSEEK3_WORDS                                                                                                \
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\\r\\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| "              \
    "?[\\p{P}\\p{S}]+"
#define DEEPSEEK3 DEEPSEEK3_WORDS "[\\r\\n]*|" SPACES
#define CASED_LETTERS                                                                                                  \
    "\\s?["                                                                                                            \
    "A-Za-zµÀ-ÖØ-öø-ƺƼ-ƿǄ-ʓʕ-ʯͰ-ͳͶͷͻ-ͽͿΆΈ-ΊΌΎ-ΡΣ-ϵϷ-ҁҊ-ԯԱ-Ֆ"                                                           \
    "Ⴀ-ჅᎠ-Ᏽᏸ-ᏽᲐ-ᲺᲽ-Ჿᴀ-ᴫᵫ-ᵷᵹ-ᶚḀ-ἕἘ-Ἕἠ-ὅὈ-Ὅὐ-ὗὙὛὝὟ-ώᾀ-ᾴᾶ-ᾼιῂ-ῄῆ-ῌ"                                                       \
    "ῐ-ΐῖ-Ίῠ-Ῥῲ-ῴῶ-ῼℂℇℊ-ℓℕℙ-ℝℤΩℨK-ℭℯ-ℴℹℼ-ℿⅅ-ⅉⅎↃↄⰀ-ⱻ"                                                                   \
    "Ȿ-ⳤⳫ-ⳮⳲⳳꙀ-ꙭꚀ-ꚛꜢ-ꝯꝱ-ꞇꞋ-ꞎꭰ-ꮿﬀ-ﬆﬓ-ﬗＡ-Ｚａ-ｚ𐐀-𐑏𐒰-𐓓𐓘-𐓻𐲀-𐲲𐳀-𐳲𑢠-𑣟𞤀-𞥃]"                                                 \
    "+"
#define DEEPSEEK_LLM                                                                                                   \
    "[\\r\\n]", CASED_LETTERS, "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+", "\\s+$",           \
        HAN_OR_HANGUL

/* Each name means what it does in llama.cpp. GLM and Kimi K2 have whole words, as in their own tokenizers. */
static const gs_splitter SPLITTERS[] = {
    {"gpt-2 phi-2 mpt olmo jais trillion granite-docling gigachat a.x-4.0 mellum exaone4 modern-bert roberta-bpe "
     "jina-es jina-de jina-v1-en",
     .patterns = {GPT2}},
    {"jina-v2-es jina-v2-de jina-v2-code", {GPT2}, .strips_mask = true},
    {"smollm refact starcoder command-r codeshell exaone minerva-7b mellum2", .patterns = {EACH_DIGIT, GPT2}},
    {"llama-bpe llama3 llama-v3 falcon3 falcon-h1 pixtral midm-2.0 lfm2 jina-v5-nano",
     {LLAMA3},
     .whole_words = true,
     .adds_bos = true},
    {"glm4 glm5", {LLAMA3}, .whole_words = true},
    {"dbrx smaug-bpe chatglm-bpe", .patterns = {LLAMA3}},
    {"qwen2 deepseek-r1-qwen megrez stablelm2 hunyuan solar-open grok-2 kormo f2llmv2 bailingmoe bailingmoe2 llada-moe "
     "domyn-edge",
     .patterns = {QWEN2}},
    {"qwen35",
     .patterns = {CONTRACTION "|" BEFORE_WORD "[\\p{L}\\p{M}]+|\\p{N}| ?[^\\s\\p{L}\\p{M}\\p{N}]+[\\r\\n]*|" SPACES}},
    {"tekken nemotron-3.5-embed", {TEKKEN}, .whole_words = true, .adds_bos = true},
    {"gpt-4o llama4 kanana2 minimax-m2 talkie", .patterns = {GPT4O}},
    {"kimi-k2",
     {"[\\p{Han}]+|" BY_CASE("&&[^\\p{Han}]", CONTRACTION "?") "|" THREE_DIGITS "|" REST},
     .whole_words = true},
    {"deepseek-v3 hunyuan-dense joyai-llm hy_v4", .patterns = {THREE_DIGITS, HAN_OR_KANA, DEEPSEEK3}},
    {"deepseek-llm", .patterns = {DEEPSEEK_LLM, "\\p{N}+"}},
    {"deepseek-llm", .patterns = {DEEPSEEK_LLM, EACH_DIGIT}}, /* for the converter: llama.cpp's nearest name */
    {"deepseek-coder", .patterns = {"[\\r\\n]", "\\s?\\p{L}+", "\\s?\\p{P}+", HAN_OR_HANGUL, EACH_DIGIT}},
    {"falcon", .patterns = {"[\\p{P}\\$\\+<=>\\^~\\|`]+", GPT2, "[0-9][0-9][0-9]"}},
    {"default", .patterns = {"[\\p{P}\\$\\+<=>\\^~\\|]+", GPT2, "\\p{N}+", "[0-9][0-9][0-9]"}},
    {"bloom poro-chat gpt3-finnish", .patterns = {BLOOM}},
    {"viking", .patterns = {BLOOM, EACH_DIGIT}},
    {"chameleon",
     {"<sentinel:[0-9]+>", "(IMGIMG)((A|B|C|D|E|F|G|H|I){1,4})Z", "([\\t\\n]|    |  )", EACH_DIGIT,
      "[\\p{P}!-/:-@\\[-`{-~]", GPT2},
     .adds_bos = true},
    {"seed-coder", .patterns = {CONTRACTION "|" WORD "|\\p{N}| ?[^\\s\\p{L}\\p{N}\\r\\n]+|" SPACES}},
    {"exaone-moe", .patterns = {CONTRACTION "|" BEFORE_WORD "(?:\\p{L}\\p{M}*(?: \\p{L}\\p{M}*)*)+|\\p{N}|" SYMBOLS
                                            "[\\r\\n/]?|" SPACES}},
    {"jais-2",
     .patterns = {CONTRACTION "|" WORD "|" THREE_DIGITS "|" SYMBOLS
                              "[\\r\\n]*|\\s*[\\r\\n]+|\\s{512}(?!\\S)|\\s{256}(?!\\S)|\\s{128}(?!\\S)|\\s{64}(?!\\S)|"
                              "\\s{32}(?!\\S)|\\s{16}(?!\\S)|\\s{8}(?!\\S)|\\s{4}(?!\\S)|\\s{1,2}(?!\\S)|\\s"}},
    {"youtu",
     {"[\uac00-\ud7a3\u3131-\u318e]+|[\uff01\u2026\u201c\u201d\u2018\u2019\u2014\uff1a\uff1b\uff0c\u3001-\u303f\ufe30-"
      "\ufe4f]+|[\u3105-\u312f]+|" HAN_OR_KANA,
      CONTRACTED_BY_CASE "|\\p{N}|" REST_WITH_SLASH},
     .whole_words = true},
    {"tiny_aya cohere2moe", .patterns = {DIGITS_FROM_RIGHT("\\d", "\\w"), GPT4O}},
    {"superbpe", .patterns = {"\\p{N}+", "(?=(\\d{3})+(?!\\d))"}},
    {"afmoe",
     .patterns =
         {DIGITS_FROM_RIGHT("\\p{N}", "\\p{N}"),
          "[\u4e00-\u9fff\u3400-\u4dbf\u8c48-\ufaff\u3040-\u309f\u30a0-\u30ff\uff65-\uff9f\u2f00-\u2fdf"
          "\u0e40-\u0e7f\u0e80-\u0eff\u1780-\u17ff\u1000-\u109f\uaa60-\uaa7f\ua9e0-\ua9ff\uac00-\ud7af\u1100-\u11ff]+",
          DEEPSEEK3}},
    {"granite-embed-multi-97m inkling2", {GPT4O}, .whole_words = true, .is_recent = true},
    {"tekken-num3",
     {BY_CASE("", "") "|" DIGITS_FROM_RIGHT("\\p{N}", "\\p{N}") "|\\p{N}{1,2}|" REST_WITH_SLASH},
     .whole_words = true,
     .adds_bos = true,
     .is_recent = true},
    {"minicpm5", {THREE_DIGITS, CONTRACTION "|" WORD "|\\p{N}+|" REST}, .whole_words = true, .is_recent = true},
    {"flint", {THREE_DIGITS, HAN_OR_KANA, CONTRACTED_BY_CASE "| ?[\\p{P}\\p{S}]+[\\r\\n]*|" SPACES}, .is_recent = true},
    {"spark2_5", {THREE_DIGITS, HAN_OR_KANA, DEEPSEEK3_WORDS "|[\\r\\n]|" BLANKS, EACH_DIGIT}, .is_recent = true},
    {"ufakzeka", {WORD "|\\p{N}|" REST}, .is_recent = true},
    {"laguna", {"[^\\n]+|[\\n]+", QWEN2}, .is_recent = true},
    {"k2-horizon",
     {CONTRACTION "|" BEFORE_WORD "(?:\\p{L}|\\p{M}|\\u200C|\\u200D)+|" THREE_DIGITS "|" REST},
     .is_recent = true},
    {"zonos3", {THREE_DIGITS "| ?[^\\s\\p{L}\\p{N}]{2,}[\\r\\n/]*| +(?!\\S)"}, .is_recent = true},
    {"gemma4 granite-embed-multi-311m sarvam-moe domyn-small", .marks_spaces = true},
    {"mmbert", .marks_spaces = true, .is_metaspace = true, .strips_mask = true},
};

const gs_splitter *gs_find_splitter(gs_text name) {
    for (const gs_splitter *row = SPLITTERS; row < SPLITTERS + GS_COUNT(SPLITTERS); row++) {
        for (const char *names = row->names; *names; names += *names == ' ') {
            const gs_text known = {names, strcspn(names, " ")};
            if (!gs_text_compare(name, known)) return row;
            names += known.length;
        }
    }
    return NULL;
}

char *gs_describe_pre_tokenizers(void) {
    gs_json json = {0};
    gs_json_printf(&json, "{\"pre_tokenizers\": [");
    for (const gs_splitter *row = SPLITTERS; row < SPLITTERS + GS_COUNT(SPLITTERS); row++) {
        gs_json_next(&json);
        gs_json_printf(&json, "{\"names\": \"%s\", \"whole_words\": %s, \"is_recent\": %s, \"patterns\": [", row->names,
                       row->whole_words ? "true" : "false", row->is_recent ? "true" : "false");
        for (int i = 0; i < GS_MAX_PATTERNS && row->patterns[i]; i++) {
            gs_json_next(&json);
            gs_json_string(&json, gs_text_of(row->patterns[i]));
        }
        gs_json_printf(&json, "]}");
    }
    gs_json_printf(&json, "]}");
    return gs_json_finish(&json);
}
