/* A pass along the rows and one along the columns, each with fixed-point weights and a rounding to bytes. */
#include "pictures/bitmap.h"

#include <math.h>
#include <string.h>

#include "base/numbers.h"

enum { WEIGHT_BITS = 22 };

static double sinc(double x) { return x ? sin(M_PI * x) / (M_PI * x) : 1; }

static double support_of(gs_filter filter) { return filter == GS_LANCZOS ? 3 : filter == GS_BICUBIC ? 2 : 1; }

static double weight_at(gs_filter filter, double distance) {
    const double x = fabs(distance);
    if (x >= support_of(filter)) return 0;
    if (filter == GS_LANCZOS) return sinc(x) * sinc(x / 3);
    if (filter == GS_BILINEAR) return 1 - x;
    return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : -0.5 * (((x - 5) * x + 8) * x - 4);
}

/* One direction: the source pixels that each shown pixel is a sum of. */
typedef struct {
    int shown, start; /* how many there are, and the first one's place on the canvas */
    int span;
    int *first, *count;
    int32_t *weights; /* [shown][span] */
} taps;

static bool find_taps(taps *t, int from, int to, int offset, int canvas, gs_filter filter, gs_arena *arena) {
    const double step = (double)from / to, stretch = fmax(step, 1), support = support_of(filter) * stretch;
    *t = (taps){.start = GS_MAX(offset, 0), .span = GS_MIN(2 * (int)ceil(support) + 1, from)};
    t->shown = GS_MIN(offset + to, canvas) - t->start;
    t->first = GS_NEW(arena, int, t->shown);
    t->count = GS_NEW(arena, int, t->shown);
    t->weights = GS_NEW(arena, int32_t, (size_t)t->shown * t->span);
    if (!t->first || !t->count || !t->weights) return false;
    for (int i = 0; i < t->shown; i++) {
        const double center = (t->start - offset + i + 0.5) * step;
        const int first = GS_MAX((int)(center - support + 0.5), 0);
        const int count = GS_MIN((int)(center + support + 0.5), from) - first;
        t->first[i] = first;
        t->count[i] = count;
        double total = 0;
        for (int k = 0; k < count; k++) total += weight_at(filter, (first + k - center + 0.5) / stretch);
        for (int k = 0; k < count; k++)
            t->weights[(size_t)i * t->span + k] =
                (int32_t)lround(weight_at(filter, (first + k - center + 0.5) / stretch) / total * (1 << WEIGHT_BITS));
    }
    return true;
}

/* Bytes from one pixel to the next along the pass, and from one line to the next. */
typedef struct {
    size_t along, across;
} strides;

static void run_pass(const taps *t, int origin, int lines, const uint8_t *in, strides from, uint8_t *out, strides to) {
    const bool by_line = from.along < from.across; /* the order of the memory */
    for (int outer = 0; outer < (by_line ? lines : t->shown); outer++)
        for (int inner = 0; inner < (by_line ? t->shown : lines); inner++) {
            const int line = by_line ? outer : inner, i = by_line ? inner : outer;
            const uint8_t *pixel = in + line * from.across + (t->first[i] - origin) * from.along;
            int32_t sums[3] = {0};
            for (int k = 0; k < t->count[i]; k++) {
                for (int c = 0; c < 3; c++) sums[c] += pixel[c] * t->weights[(size_t)i * t->span + k];
                pixel += from.along;
            }
            for (int c = 0; c < 3; c++) {
                const int32_t value = (sums[c] + (1 << (WEIGHT_BITS - 1))) >> WEIGHT_BITS;
                out[line * to.across + i * to.along + c] = (uint8_t)GS_MIN(GS_MAX(value, 0), 255);
            }
        }
}

static strides transposed(strides s) { return (strides){s.across, s.along}; }

/* The strides are those of the first pass, which computes only the lines that the second one reads. */
static bool run_passes(const taps *first, const taps *second, const uint8_t *in, strides from, uint8_t *out, strides to,
                       gs_arena *arena) {
    const int origin = second->first[0];
    const int lines = second->first[second->shown - 1] + second->count[second->shown - 1] - origin;
    const strides between = {3, 3 * (size_t)first->shown};
    uint8_t *halfway = gs_arena_alloc(arena, lines, between.across);
    if (!halfway) return false;
    run_pass(first, 0, lines, in + origin * from.across, from, halfway, between);
    run_pass(second, origin, first->shown, halfway, transposed(between), out, transposed(to));
    return true;
}

bool gs_frame_bitmap(const gs_bitmap *source, const gs_framing *framing, gs_filter filter, gs_arena *arena,
                     gs_bitmap *result) {
    const gs_bitmap in = *source;
    const gs_size canvas = framing->canvas, resized = framing->resized;
    *result = in;
    if (canvas.width == in.width && canvas.height == in.height && !memcmp(&canvas, &resized, sizeof canvas))
        return true;
    const strides from = {3, 3 * (size_t)in.width}, to = {3, 3 * (size_t)canvas.width};
    uint8_t *pixels = gs_arena_alloc(arena, canvas.height, to.across);
    taps x, y;
    if (!pixels || !find_taps(&x, in.width, resized.width, framing->left, canvas.width, filter, arena) ||
        !find_taps(&y, in.height, resized.height, framing->top, canvas.height, filter, arena))
        return false;
    *result = (gs_bitmap){canvas.width, canvas.height, pixels};
    for (size_t at = 0; at < canvas.height * to.across; at += 3) memcpy(pixels + at, framing->fill, 3);
    uint8_t *corner = pixels + y.start * to.across + x.start * to.along;
    /* The order shows in the rounding. Pillow 13 goes down the columns first if the height shrinks far more. */
    if (in.height - resized.height > GS_MAX(2 * ((int64_t)in.width - resized.width), 0))
        return run_passes(&y, &x, in.rgb, transposed(from), corner, transposed(to), arena);
    return run_passes(&x, &y, in.rgb, from, corner, to, arena);
}
