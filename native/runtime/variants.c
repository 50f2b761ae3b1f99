/* Compiled twice: for the shared library, which opens a variant's own library, and with GS_STATIC for the
 * static one, which holds them all. */
#include "runtime/variants.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/json.h"
#include "base/system.h"
#include "ggsmith.h"
#include "runtime/devices/devices.h"
#include "runtime/processor.h"
#include "variant_table.h" /* written by tools/ggsmith/_toolchain/variants.py */

typedef struct {
    const char *name, *library, *symbol;
    uint64_t needs;
} variant;

/* From the baseline up. */
#define VARIANT(name, needs) {#name, "libggsmith-" #name GS_LIBRARY_SUFFIX, "gs_kernels_" #name, needs},
static const variant VARIANTS[] = {GS_EACH_VARIANT(VARIANT)};

/* Every accepted name, and the variant that serves it. */
static const struct {
    const char *name;
    int variant;
} NAMES[] = {GS_NAME_ROWS};

#ifdef GS_STATIC

#define DECLARE(name, index) extern const gs_kernels gs_kernels_##name;
#define ADDRESS(name, index) [index] = &gs_kernels_##name,
GS_EACH_BUILT_VARIANT(DECLARE)
static const gs_kernels *const LINKED[GS_COUNT(VARIANTS)] = {GS_EACH_BUILT_VARIANT(ADDRESS)};

static const char *home(void) { return "this program"; }
static const gs_kernels *open_variant(const variant *v) { return LINKED[v - VARIANTS]; }
static bool is_present(const variant *v) { return open_variant(v); }

#else

static const char *home(void) { return gs_library_folder(); }
static bool is_present(const variant *v) { return gs_library_exists(v->library); }

const void *gs_open_table(const char *library, const char *symbol, const char *remedy) {
    const char *const *version = gs_library_symbol(library, symbol, remedy);
    if (!version || !strcmp(*version, GS_VERSION)) return version;
    gs_fail("%s/%s is from ggsmith %s, not " GS_VERSION ". Delete it, or install ggsmith again.", home(), library,
            *version);
    return NULL;
}

static const gs_kernels *open_variant(const variant *v) {
    return gs_open_table(v->library, v->symbol, GS_REMEDY_REINSTALL);
}

#endif

static struct {
    uint64_t features;
    const variant *variant;
    const gs_kernels *kernels;
    char failure[GS_PATH_BYTES];
} choice;

static uint64_t missing_features(const variant *v) { return v->needs & ~choice.features; }

static bool pick_forced(const char *name) {
    for (int i = 0; i < GS_COUNT(NAMES); i++) {
        if (strcmp(name, NAMES[i].name)) continue;
        const variant *v = &VARIANTS[NAMES[i].variant];
        choice.variant = v;
        if (missing_features(v))
            return gs_fail("GGSMITH_VARIANT=%s needs %s, which this CPU or OS lacks. Unset it.", name,
                           gs_feature_name(__builtin_ctzll(missing_features(v))));
        return is_present(v) ||
               gs_fail("GGSMITH_VARIANT=%s is not in %s. Unset it, or run `scons variants=all`.", name, home());
    }
    return gs_fail("GGSMITH_VARIANT=%s is not a variant. Unset it, or use one of: " GS_NAME_LIST ".", name);
}

static bool pick_best(void) {
    for (int i = GS_COUNT(VARIANTS) - 1; i >= 0; i--) {
        choice.variant = &VARIANTS[i];
        if (!missing_features(choice.variant) && is_present(choice.variant)) return true;
    }
    return gs_fail("%s holds no variant that this CPU runs. Run `scons variants=all`.", home());
}

static void choose(void) {
    choice.features = gs_usable_features();
    const char *forced = getenv("GGSMITH_VARIANT");
    const bool is_forced = forced && *forced && strcmp(forced, "native");
    if (is_forced ? pick_forced(forced) : pick_best()) choice.kernels = open_variant(choice.variant);
    if (!choice.kernels) snprintf(choice.failure, sizeof choice.failure, "%s", gs_error());
}

const gs_kernels *gs_chosen_kernels(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, choose);
    if (!choice.kernels) gs_fail("%s", choice.failure);
    return choice.kernels;
}

const char *gs_variant(void) { return gs_chosen_kernels() ? choice.variant->name : NULL; }

char *gs_describe_system(void) {
    if (!gs_chosen_kernels()) return NULL;
    gs_json json = {0};
    gs_json_printf(&json, "{\"version\":\"%s\",\"cpu\":", gs_version());
    gs_json_string(&json, gs_text_of(gs_name_processor().text));
    gs_json_printf(&json, ",\"threads\":%d,\"features\":[", gs_default_threads());
    for (uint64_t rest = choice.features; rest; rest &= rest - 1) {
        gs_json_next(&json);
        gs_json_string(&json, gs_text_of(gs_feature_name(__builtin_ctzll(rest))));
    }
    gs_json_printf(&json, "],\"variants\":[");
    for (const variant *v = VARIANTS; v < VARIANTS + GS_COUNT(VARIANTS); v++) {
        if (!is_present(v)) continue;
        gs_json_next(&json);
        gs_json_printf(&json, "{\"name\":\"%s\",\"supported\":%s}", v->name, missing_features(v) ? "false" : "true");
    }
    gs_json_printf(&json, "],\"variant\":\"%s\",", gs_variant());
    gs_describe_devices(&json);
    gs_json_printf(&json, "}");
    return gs_json_finish(&json);
}
