/* A static library holds every variant, so each global name ends in the variant's, which the build defines. */
#pragma once

#define JOIN(name, variant) name##_##variant
#define JOIN_EXPANDED(name, variant) JOIN(name, variant)
#define PER_VARIANT(name) JOIN_EXPANDED(name, GS_VARIANT)
