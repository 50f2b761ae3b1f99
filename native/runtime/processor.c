#include "runtime/processor.h"

#include <stdio.h>
#include <string.h>

#include "runtime/cpu_probe.h"
#include "variant_table.h"

#if defined(__x86_64__)

gs_processor_name gs_name_processor(void) {
    unsigned words[13] = {0}; /* the last one ends the string */
    for (unsigned i = 0; i < 12; i++) words[i] = cpuid(0x80000002 + i / 4, 0, i % 4);
    const char *padded = (const char *)words;
    gs_processor_name name;
    int length = snprintf(name.text, sizeof name.text, "%s", padded + strspn(padded, " "));
    while (length && name.text[length - 1] == ' ') name.text[--length] = 0;
    return name;
}

#elif defined(__APPLE__)

gs_processor_name gs_name_processor(void) {
    gs_processor_name name = {"arm64"};
    sysctlbyname("machdep.cpu.brand_string", name.text, &(size_t){sizeof name.text - 1}, NULL, 0);
    return name;
}

#else

/* Linux gives an Arm CPU no name, only part numbers. */
gs_processor_name gs_name_processor(void) { return (gs_processor_name){"aarch64"}; }

#endif

bool gs_is_intel(void) {
#ifdef __x86_64__
    return cpuid(0, 0, EBX) == signature_INTEL_ebx;
#else
    return false;
#endif
}

uint64_t gs_usable_features(void) {
#define IS_USABLE(name, ...) has(__VA_ARGS__),
    const bool usable[] = {GS_EACH_FEATURE(IS_USABLE)};
    uint64_t features = 0;
    for (unsigned i = 0; i < sizeof usable / sizeof *usable; i++) features |= (uint64_t)usable[i] << i;
    return features;
}

const char *gs_feature_name(int bit) {
#define NAME(name, ...) name,
    static const char *const NAMES[] = {GS_EACH_FEATURE(NAME)};
    return NAMES[bit];
}
