#include "runtime/variants.h"

#include <cpuid.h>
#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/error.h"
#include "base/json.h"
#include "ggsmith.h"
#include "variant_table.h" /* written by the build, from tools/build/variants.py */

enum { EAX, EBX, ECX, EDX };

static const struct {
    const char *name;
    unsigned leaf, word, bit;
    unsigned saved_state; /* the bits of XCR0 that the OS must have turned on */
} FEATURES[] = {GS_FEATURE_ROWS};

/* From the baseline up. Bit i of `needs` stands for FEATURES[i]. */
static const struct {
    const char *name;
    uint64_t needs;
} VARIANTS[] = {GS_VARIANT_ROWS};

static struct {
    uint64_t features;
    char folder[PATH_MAX];
    int variant;
    const gs_kernels *kernels;
    char failure[PATH_MAX];
} choice;

static unsigned cpuid(unsigned leaf, unsigned word) {
    unsigned words[4] = {0};
    __get_cpuid_count(leaf, 0, &words[EAX], &words[EBX], &words[ECX], &words[EDX]);
    return words[word];
}

static uint64_t usable_features(void) {
    unsigned saved_state = 0;
    if (cpuid(1, ECX) & bit_OSXSAVE) __asm__ volatile("xgetbv" : "=a"(saved_state) : "c"(0) : "edx");
    uint64_t features = 0;
    for (int i = 0; i < GS_COUNT(FEATURES); i++)
        if ((cpuid(FEATURES[i].leaf, FEATURES[i].word) >> FEATURES[i].bit & 1) &&
            !(FEATURES[i].saved_state & ~saved_state))
            features |= UINT64_C(1) << i;
    return features;
}

/* Variants lie beside this library. Its path may be relative, so it is resolved before the program can move. */
__attribute__((constructor)) static void find_folder(void) {
    Dl_info self;
    if (dladdr(&choice, &self) && realpath(self.dli_fname, choice.folder)) *strrchr(choice.folder, '/') = 0;
}

typedef struct {
    char text[PATH_MAX + 64];
} path;

static path path_of(int variant) {
    path library;
    snprintf(library.text, sizeof library.text, "%s/libggsmith-%s.so", choice.folder, VARIANTS[variant].name);
    return library;
}

static bool is_present(int variant) { return !access(path_of(variant).text, R_OK); }
static uint64_t missing_features(int variant) { return VARIANTS[variant].needs & ~choice.features; }

static bool pick_forced(const char *name) {
    for (int i = 0; i < GS_COUNT(VARIANTS); i++) {
        if (strcmp(name, VARIANTS[i].name)) continue;
        choice.variant = i;
        if (missing_features(i))
            return gs_fail("GGSMITH_VARIANT=%s needs %s, which this CPU or OS lacks. Unset it.", name,
                           FEATURES[__builtin_ctzll(missing_features(i))].name);
        return is_present(i) ||
               gs_fail("GGSMITH_VARIANT=%s is not in %s. Unset it, or run `scons variants=all`.", name, choice.folder);
    }
    return gs_fail("GGSMITH_VARIANT=%s is not a variant. Unset it, or use one of: " GS_VARIANT_NAMES ".", name);
}

static bool pick_best(void) {
    for (choice.variant = GS_COUNT(VARIANTS) - 1; choice.variant >= 0; choice.variant--)
        if (!missing_features(choice.variant) && is_present(choice.variant)) return true;
    return gs_fail("%s holds no variant that this CPU runs. Run `scons variants=all`.", choice.folder);
}

static void choose(void) {
    choice.features = usable_features();
    const char *forced = getenv("GGSMITH_VARIANT");
    if (forced && *forced ? pick_forced(forced) : pick_best()) {
        void *library = dlopen(path_of(choice.variant).text, RTLD_NOW | RTLD_LOCAL);
        choice.kernels = library ? dlsym(library, GS_KERNELS_SYMBOL) : NULL;
        if (!choice.kernels) gs_fail("%s. Build or install ggsmith again.", dlerror());
    }
    if (!choice.kernels) snprintf(choice.failure, sizeof choice.failure, "%s", gs_error());
}

const gs_kernels *gs_chosen_kernels(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, choose);
    if (!choice.kernels) gs_fail("%s", choice.failure);
    return choice.kernels;
}

const char *gs_variant(void) { return gs_chosen_kernels() ? VARIANTS[choice.variant].name : NULL; }

static void write_cpu_name(gs_json *json) {
    unsigned words[13] = {0}; /* the last one ends the string */
    for (unsigned i = 0; i < 12; i++) words[i] = cpuid(0x80000002 + i / 4, i % 4);
    const char *name = (const char *)words;
    gs_text text = gs_text_of(name + strspn(name, " "));
    while (text.length && text.bytes[text.length - 1] == ' ') text.length--;
    gs_json_string(json, text);
}

char *gs_describe_system(void) {
    if (!gs_chosen_kernels()) return NULL;
    gs_json json = {0};
    gs_json_printf(&json, "{\"version\":\"%s\",\"cpu\":", gs_version());
    write_cpu_name(&json);
    gs_json_printf(&json, ",\"threads\":%d,\"features\":[", gs_default_threads());
    for (int i = 0; i < GS_COUNT(FEATURES); i++) {
        if (!(choice.features >> i & 1)) continue;
        gs_json_next(&json);
        gs_json_string(&json, gs_text_of(FEATURES[i].name));
    }
    gs_json_printf(&json, "],\"variants\":[");
    for (int i = 0; i < GS_COUNT(VARIANTS); i++) {
        if (!is_present(i)) continue;
        gs_json_next(&json);
        gs_json_printf(&json, "{\"name\":\"%s\",\"supported\":%s}", VARIANTS[i].name,
                       missing_features(i) ? "false" : "true");
    }
    gs_json_printf(&json, "],\"variant\":\"%s\"}", gs_variant());
    return gs_json_finish(&json);
}
