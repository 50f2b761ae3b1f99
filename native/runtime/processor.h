/* What this CPU is, and which of the table's features both it and the OS support. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Bit i stands for the i-th row of GS_EACH_FEATURE. */
uint64_t gs_usable_features(void);
const char *gs_feature_name(int bit);

typedef struct {
    char text[64];
} gs_processor_name;

gs_processor_name gs_name_processor(void);
bool gs_is_intel(void);
