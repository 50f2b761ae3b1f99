/* has() says whether both the CPU and the OS support a feature, given the probe of its row in cpus.py.
 * The launcher of `ggsmith build` uses this file too, so it includes nothing of the engine. */
#pragma once

#include <stdbool.h>

#if defined(__x86_64__)
#include <cpuid.h>

enum { EAX, EBX, ECX, EDX };

static inline unsigned cpuid(unsigned leaf, unsigned subleaf, unsigned word) {
    unsigned words[4] = {0};
    __get_cpuid_count(leaf, subleaf, &words[EAX], &words[EBX], &words[ECX], &words[EDX]);
    return words[word];
}

/* `state` has the bits of XCR0 that the OS must have turned on, to say that it saves those registers. */
static inline bool has(unsigned leaf, unsigned subleaf, unsigned word, unsigned bit, unsigned state) {
    unsigned saved = 0;
    if (state && cpuid(1, 0, ECX) & bit_OSXSAVE) __asm__ volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
    return !(state & ~saved) && (!subleaf || subleaf <= cpuid(leaf, 0, EAX)) && cpuid(leaf, subleaf, word) >> bit & 1;
}

#elif defined(__APPLE__)
#include <sys/sysctl.h>

static inline bool has_sysctl(const char *name) {
    int value = 0;
    return !sysctlbyname(name, &value, &(size_t){sizeof value}, NULL, 0) && value;
}
#define has(capabilities, bit, sysctl) has_sysctl("hw.optional." sysctl)

#else
#include <sys/auxv.h>

#define has(capabilities, bit, sysctl) (getauxval(capabilities) >> bit & 1)

#endif
