/* Encodes floats as a codebook type. For each scale that it tries, it finds the best of all the codebook's entries. */
#include "cpu/quantize_lanes.h"
#include "format/codebooks.h"

/* The nearest entry
 *
 * An entry's error is the sum of those of its two halves, and there are only 81 or 64 different halves. The entries
 * that share a second half follow each other, so each entry costs just one comparison of its first half's error. */

enum {
    MOST_SIZES = 8,
    MOST_QUARTERS = 9, /* a quarter of an entry is two codes of 3 sizes, or one of 8 */
    MOST_HALVES = MOST_QUARTERS * MOST_QUARTERS,
    TAG = 127,    /* these bits of an error name its half, so that taking the least error keeps the name too */
    TOGETHER = 4, /* searches that share one walk through the codebook */
};

typedef vfloat errors[TOGETHER];

typedef struct {
    gs_codebook format;
    int group;
    bool has_signs;                             /* or else the IQ1 types' shifts */
    int quarters;                               /* that there are */
    int second_shift;                           /* of an entry's second half */
    uint32_t codes[MOST_HALVES];                /* of each half, placed as a first one */
    int ends[MOST_HALVES];                      /* of the entries with each second half */
    uint16_t first_halves[GS_LARGEST_CODEBOOK]; /* each entry's, in bytes of a list of `errors` */
} codebook;

GS_INLINE int half_number(const codebook *book, uint32_t half) {
    const int a = half & 7, b = half >> 8 & 7, c = half >> 16 & 7, d = half >> 24 & 7;
    return book->format.width == GS_OCTET ? a + 3 * b + 9 * c + 27 * d : a + 8 * b;
}

static void open_codebook(gs_type type, codebook *book) {
    const gs_codebook format = gs_codebook_of(type);
    const bool is_octet = format.width == GS_OCTET;
    *book = (codebook){format, gs_layout_of(type).group, format.signs.bits > 1, is_octet ? 9 : 8, is_octet ? 4 : 16};
    GS_LOOP
    for (int i = 0; i < format.count; i++) {
        const uint32_t entry = gs_codebooks[format.first + i], second = entry >> book->second_shift & 0x07070707;
        const uint32_t first = entry ^ second << book->second_shift;
        book->first_halves[i] = half_number(book, first) * sizeof(errors);
        book->ends[half_number(book, second)] = i + 1;
        book->codes[half_number(book, first)] = first;
        book->codes[half_number(book, second)] = second;
    }
}

GS_INLINE vfloat tagged(vfloat error, int half) { return (vfloat)(((vint)error & ~TAG) | half); }

/* The error of each quarter that the values from x on can be. None is subnormal, even with a tag. */
GS_INLINE void price_quarter(const codebook *book, const vfloat *x, const vfloat *w, const vfloat *levels, int search,
                             errors quarter[MOST_QUARTERS]) {
    const float floor = 1e-30f;
    if (book->format.width < GS_OCTET) {
        GS_UNROLL
        for (int i = 0; i < MOST_SIZES; i++)
            quarter[i][search] = w[0] * (x[0] - levels[i]) * (x[0] - levels[i]) + floor;
        return;
    }
    GS_UNROLL
    for (int i = 0; i < MOST_QUARTERS; i++) {
        const vfloat a = x[0] - levels[i % 3], b = x[1] - levels[i / 3];
        quarter[i][search] = (w[0] * a * a + floor) + w[1] * b * b;
    }
}

/* Finds TOGETHER entries, for the values from x on. The first half of those has scales[0], and the rest scales[1]. */
static __attribute__((noinline)) void find_entries(const codebook *book, const vfloat *x, const vfloat *w,
                                                   const vfloat scales[2], int sign, vint found[TOGETHER]) {
    const int width = book->format.width, count = book->quarters;
    errors quarters[4][MOST_QUARTERS], firsts[MOST_HALVES], best_firsts[MOST_HALVES], least;
    GS_LOOP
    for (int s = 0; s < TOGETHER; s++) {
        vfloat levels[MOST_SIZES];
        for (int i = 0; i < MOST_SIZES; i++)
            levels[i] = scales[s / 2] * (float)gs_codebook_level(&book->format, sign << GS_SIGN_BIT | i);
        GS_LOOP
        for (int q = 0; q < 4; q++) {
            const int at = s * width + q * width / 4;
            price_quarter(book, x + at, w + at, levels, s, quarters[q]);
        }
    }
    for (int b = 0, half = 0; b < count; b++) {
        GS_LOOP
        for (int a = 0; a < count; a++, half++)
            for (int s = 0; s < TOGETHER; s++) firsts[half][s] = tagged(quarters[0][a][s] + quarters[1][b][s], half);
    }
    for (int s = 0; s < TOGETHER; s++) least[s] = tagged(splat(0x1p120f), 0);
    for (int b = 0, half = 0, entry = 0; b < count; b++) {
        GS_LOOP
        for (int a = 0; a < count; a++, half++) {
            errors first;
            for (int s = 0; s < TOGETHER; s++) first[s] = splat(0x1p121f);
            for (const int end = book->ends[half]; entry < end; entry++) {
                const vfloat *own = (const vfloat *)((const char *)firsts + book->first_halves[entry]);
                for (int s = 0; s < TOGETHER; s++) first[s] = smaller(first[s], own[s]);
            }
            for (int s = 0; s < TOGETHER; s++) {
                best_firsts[half][s] = first[s];
                least[s] = smaller(least[s], tagged(first[s] + (quarters[2][a][s] + quarters[3][b][s]), half));
            }
        }
    }
    GS_LOOP
    for (int s = 0; s < TOGETHER; s++) {
        int32_t seconds[LANES], entries[LANES];
        store_bits(seconds, (vint)least[s] & TAG);
        GS_LOOP
        for (int lane = 0; lane < LANES; lane++) {
            const int first = load_word((const float *)&best_firsts[seconds[lane]][s] + lane) & TAG;
            entries[lane] = book->codes[first] | book->codes[seconds[lane]] << book->second_shift;
        }
        found[s] = load_bits(entries);
    }
}

/* Rounding a run */

enum { OCTETS = RUN / GS_OCTET };

typedef struct {
    const vfloat *w;    /* how much each value's error counts */
    vfloat x[RUN];      /* times the signs */
    vint signs[OCTETS]; /* as an octet has them */
} run;

/* Weighted sums of level^2 and of level * value. */
typedef struct {
    vfloat ll, lx;
} moments;

typedef struct {
    vint codes;
    moments sums;
} rounded_octet;

/* The weighted squared error, less a constant of the values. */
GS_INLINE vfloat error_of(moments m, vfloat scale) { return scale * (scale * m.ll - 2 * m.lx); }

GS_INLINE rounded_octet pick_octet(vint mask, rounded_octet yes, rounded_octet no) {
    return (rounded_octet){pick_bits(mask, yes.codes, no.codes),
                           {pick(mask, yes.sums.ll, no.sums.ll), pick(mask, yes.sums.lx, no.sums.lx)}};
}

static moments sum_of(const rounded_octet *octets, int count) {
    moments m = {0};
    GS_LOOP
    for (int i = 0; i < count; i++) m = (moments){m.ll + octets[i].sums.ll, m.lx + octets[i].sums.lx};
    return m;
}

static __attribute__((noinline)) void levels_of(const codebook *book, vint octet, vfloat levels[GS_OCTET]) {
    GS_LOOP
    for (int half = 0; half < 2; half++) {
        const vint codes = shift_right(octet, 4 * half) & 0x0f0f0f0f;
        const vint bytes = look_up(book->format.levels[0], book->format.levels[1], codes);
        for (int i = 0; i < 4; i++) levels[4 * half + i] = to_float(shift_left(bytes, 24 - 8 * i) >> 24);
    }
}

/* Where the count of negative values must be even and is not, the value that loses least gets the wrong sign. */
static void describe_run(const codebook *book, const vfloat *x, const vfloat *w, run *r) {
    r->w = w;
    GS_LOOP
    for (int at = 0; at < RUN; at += GS_OCTET) {
        vint signs = {0}, is_odd = {0}, cheapest = {0};
        vfloat least = splat(INFINITY);
        GS_LOOP
        for (int i = 0; i < GS_OCTET; i++) {
            const vint bit = (vint){0} + (int32_t)(8u << gs_code_shift(i)), is_negative = x[at + i] < 0;
            const vfloat loss = w[at + i] * magnitude(x[at + i]);
            signs |= is_negative & bit;
            is_odd ^= is_negative;
            cheapest = pick_bits(loss < least, bit, cheapest);
            least = smaller(loss, least);
        }
        if (book->format.signs.bits == 7) signs ^= is_odd & cheapest;
        if (!book->has_signs) signs = (vint){0};
        r->signs[at / GS_OCTET] = signs;
        GS_LOOP
        for (int i = 0; i < GS_OCTET; i++)
            r->x[at + i] = pick((shift_right(signs, gs_code_shift(i)) & 8) != 0, -x[at + i], x[at + i]);
    }
}

/* With the sign bit of every code set to `sign`. Each half of the run has its own scale. */
static void round_with_sign(const codebook *book, const run *r, const vfloat scales[2], int sign,
                            rounded_octet octets[OCTETS]) {
    vint found[2 * TOGETHER];
    if (book->format.width == GS_OCTET) {
        find_entries(book, r->x, r->w, scales, sign, found);
    } else {
        find_entries(book, r->x, r->w, scales, sign, found);
        find_entries(book, r->x + RUN / 2, r->w + RUN / 2, scales, sign, found + TOGETHER);
        for (int i = 0; i < OCTETS; i++) found[i] = found[2 * i] | found[2 * i + 1] << 4;
    }
    GS_LOOP
    for (int i = 0; i < OCTETS; i++) {
        const vint codes = found[i] | (int32_t)(sign * 0x88888888u);
        vfloat levels[GS_OCTET];
        levels_of(book, codes, levels);
        moments m = {0};
        GS_LOOP
        for (int k = 0; k < GS_OCTET; k++) {
            const vfloat weighted = r->w[i * GS_OCTET + k] * levels[k];
            m = (moments){m.ll + weighted * levels[k], m.lx + weighted * r->x[i * GS_OCTET + k]};
        }
        octets[i] = (rounded_octet){codes | r->signs[i], m};
    }
}

/* The IQ1 types try both shifts. IQ1_S has one for the run, and IQ1_M one for each octet. */
static void round_run(const codebook *book, const run *r, const vfloat scales[2], rounded_octet octets[OCTETS]) {
    round_with_sign(book, r, scales, 0, octets);
    if (book->has_signs) return;
    rounded_octet others[OCTETS];
    round_with_sign(book, r, scales, 1, others);
    const int sharing = book->format.signs.step ? 1 : OCTETS;
    GS_LOOP
    for (int first = 0; first < OCTETS; first += sharing) {
        const vfloat scale = scales[first / 2];
        const vint better =
            error_of(sum_of(others + first, sharing), scale) < error_of(sum_of(octets + first, sharing), scale);
        GS_LOOP
        for (int i = first; i < first + sharing; i++) octets[i] = pick_octet(better, others[i], octets[i]);
    }
}

/* Choosing the scales */

/* The first scale that a group tries gives its highest level a mix of three sizes: the values' weighted root mean
 * square, the same with each value weighted by its square too, and the largest. The mixes are those that gave the least
 * error in a sample of gpt2's matrices. More tries would take at most another 3% off it. */
typedef struct {
    float of_rms, of_high_rms, of_largest;
    int tries;
} scale_search;

static scale_search scale_search_of(gs_type type) {
    switch (type) {
    case GS_IQ1_S: return (scale_search){0.75f, 0.4f, 0, 1};
    case GS_IQ1_M: return (scale_search){0.65f, 0.55f, 0, 3};
    case GS_IQ2_S: return (scale_search){0.3f, 0.65f, 0.26f, 3};
    case GS_IQ3_XXS: return (scale_search){0.8f, 0.7f, 0.21f, 6};
    case GS_IQ3_S: return (scale_search){0.74f, 0.05f, 0.65f, 4};
    default: return (scale_search){0.35f, 0.7f, 0.2f, 5};
    }
}

#define HEADROOM 1.08f /* of the highest multiple, over a block's largest guess */

static vfloat square_root(vfloat v) {
    for (int lane = 0; lane < LANES; lane++) v[lane] = sqrtf(v[lane]);
    return v;
}

static vfloat guess_scale(const codebook *book, scale_search search, const vfloat *x, const vfloat *w) {
    vfloat sum = splat(0), squares = splat(0), fourths = splat(0), largest = splat(0);
    GS_LOOP
    for (int i = 0; i < book->group; i++) {
        const vfloat square = x[i] * x[i];
        sum += w[i];
        squares += w[i] * square;
        fourths += w[i] * square * square;
        largest = larger(largest, magnitude(x[i]));
    }
    const vfloat size = search.of_rms * square_root(ratio(squares, sum)) +
                        search.of_high_rms * square_root(ratio(fourths, squares)) + search.of_largest * largest;
    return size / (float)gs_codebook_level(&book->format, book->format.sizes - 1);
}

/* LANES blocks. A group's scale is unit * odd(multiple). */
typedef struct {
    vfloat unit, multiples[SPAN / 16];
    rounded_octet octets[SPAN / GS_OCTET];
} encoded;

GS_INLINE vfloat odd(vfloat multiple) { return 2 * multiple + 1; }

/* The multiple that would give this scale, before rounding. */
GS_INLINE vfloat multiple_for(const encoded *e, vfloat scale) { return (ratio(scale, e->unit) - 1) / 2; }

/* Each group starts at its guess, and fits a multiple to the codes that it gets there. The range of multiples that it
 * has tried then grows, on the side where the best fit so far lies. */
static void search_run(const codebook *book, int tries, const run *r, const vfloat *guesses, int at, encoded *e) {
    const int groups = RUN / book->group, octets = OCTETS / groups;
    const float highest = (float)((1 << book->format.multiples.bits) - 1);
    vfloat *multiples = e->multiples + at / book->group, low[2], high[2], least[2], next[2];
    rounded_octet *best = e->octets + at / GS_OCTET;
    for (int g = 0; g < groups; g++) {
        low[g] = high[g] = next[g] = nearest(clamp(multiple_for(e, guesses[g]), 0, highest));
        least[g] = splat(INFINITY);
    }
    GS_LOOP
    for (int i = 0; i < tries; i++) {
        rounded_octet tried[OCTETS];
        round_run(book, r, (vfloat[]){e->unit * odd(next[0]), e->unit * odd(next[groups - 1])}, tried);
        GS_LOOP
        for (int g = 0; g < groups; g++) {
            const moments m = sum_of(tried + g * octets, octets);
            const vfloat fitted = nearest(clamp(multiple_for(e, ratio(m.lx, m.ll)), 0, highest));
            const vfloat error = error_of(m, e->unit * odd(fitted));
            const vint better = error < least[g];
            least[g] = pick(better, error, least[g]);
            multiples[g] = pick(better, fitted, multiples[g]);
            GS_LOOP
            for (int k = g * octets; k < (g + 1) * octets; k++) best[k] = pick_octet(better, tried[k], best[k]);
            const moments kept = sum_of(best + g * octets, octets);
            const vint lies_above = 2 * multiple_for(e, ratio(kept.lx, kept.ll)) > low[g] + high[g];
            const vint goes_up = (lies_above | (low[g] == 0)) & (high[g] < highest);
            next[g] = pick(goes_up, larger(high[g] + 1, multiples[g]), smaller(low[g] - 1, multiples[g]));
            low[g] = smaller(low[g], next[g]);
            high[g] = larger(high[g], next[g]);
        }
    }
}

/* The least-squares unit for all that was chosen. */
static vfloat fitted_unit(const codebook *book, const encoded *e) {
    moments m = {0};
    GS_LOOP
    for (int i = 0; i < SPAN / GS_OCTET; i++) {
        const vfloat times = odd(e->multiples[i * GS_OCTET / book->group]);
        m = (moments){m.ll + e->octets[i].sums.ll * times * times, m.lx + e->octets[i].sums.lx * times};
    }
    return ratio(m.lx, m.ll);
}

/* Encoding blocks */

/* Adds shares of the errors of the run at `first` to the values before it. */
static void feed_back(const codebook *book, const encoded *e, int first, const float *shares, vfloat *x) {
    GS_LOOP
    for (int at = first; at < first + RUN; at += GS_OCTET) {
        const vfloat scale = e->unit * odd(e->multiples[at / book->group]);
        vfloat off[GS_OCTET];
        levels_of(book, e->octets[at / GS_OCTET].codes, off);
        for (int i = 0; i < GS_OCTET; i++) off[i] = x[at + i] - off[i] * scale;
        GS_LOOP
        for (int to = 0; to < first; to++)
            for (int i = 0; i < GS_OCTET; i++) x[to] += off[i] * shares[(at + i) * SPAN + to];
    }
}

/* Divides by the largest size, which it returns, so that no sum leaves the range of floats. */
static vfloat normalize(vfloat *x) {
    vfloat largest = splat(1e-30f);
    GS_LOOP
    for (int i = 0; i < SPAN; i++) largest = larger(largest, magnitude(x[i]));
    GS_LOOP
    for (int i = 0; i < SPAN; i++) x[i] /= largest;
    return largest;
}

static void pack_lanes(gs_type type, const encoded *e, vfloat d, int blocks, uint8_t *target) {
    const gs_layout layout = gs_layout_of(type);
    const int groups = SPAN / layout.group;
    GS_LOOP
    for (int lane = 0; lane < blocks; lane++) {
        gs_codebook_fields fields = {gs_half_from_float(d[lane])};
        GS_LOOP
        for (int g = 0; g < groups; g++) fields.multiples[g] = (uint8_t)e->multiples[g][lane];
        GS_LOOP
        for (int i = 0; i < GS_COUNT(fields.octets); i++) fields.octets[i] = e->octets[i].codes[lane];
        gs_pack_codebook_block(type, &fields, target + lane * layout.bytes);
    }
}

bool gs_encode_with_codebook(gs_type type, vfloat *x, const vfloat *importance, const float *feedback, int blocks,
                             uint8_t *target) {
    codebook book;
    open_codebook(type, &book);
    const scale_search search = scale_search_of(type);
    const vfloat size = normalize(x);
    vfloat w[SPAN], guesses[SPAN / 16], largest = splat(0);
    GS_LOOP
    for (int i = 0; i < SPAN; i++) w[i] = importance ? importance[i] + 1e-9f : splat(1); /* all count a little */
    for (int at = 0; at < SPAN; at += book.group) {
        guesses[at / book.group] = guess_scale(&book, search, x + at, w + at);
        largest = larger(largest, guesses[at / book.group]);
    }
    encoded e = {largest * HEADROOM / (float)((2 << book.format.multiples.bits) - 1)};
    for (int at = SPAN - RUN; at >= 0; at -= RUN) {
        run r;
        describe_run(&book, x + at, w + at, &r);
        search_run(&book, search.tries, &r, guesses + at / book.group, at, &e);
        if (feedback) feed_back(&book, &e, at, feedback, x);
    }
    const vfloat d = round_to_half((feedback ? e.unit : fitted_unit(&book, &e)) * size / book.format.unit);
    if (sum_of_lanes(d * 0) != 0) return false;
    pack_lanes(type, &e, d, blocks, target);
    return true;
}
