#include "cpu/dense.h"

/* A tile's sums take three quarters of the registers. A row that is left over gets as many as fit in 64 columns, the
 * usual size of a head. */
#if TILE_LANES == 16 || defined(__aarch64__)
enum { VECTORS = 4 };
#else
enum { VECTORS = 2 };
#endif
enum { ROWS = 6, FEWER_ROWS = 4, LONE_VECTORS = GS_MIN(8, 64 / TILE_LANES), LINE_FLOATS = 16 };

GS_INLINE tile_float load_b(gs_type type, const dense_product *p, size_t at) {
    return type == GS_F16 ? tile_load_halves((const gs_half *)p->b + at) : tile_load((const float *)p->b + at);
}

/* The part of c that is summed in registers. Row r's vector v is sums[r * vectors + v]. */
typedef struct {
    int row, rows, column, vectors;
} tile;

GS_INLINE float *place_in_c(const dense_product *p, tile t, int r, int v) {
    return p->c + t.row * p->c_stride + t.column + r * p->c_stride + v * TILE_LANES;
}

/* Adds column k of a times row k of b. */
GS_INLINE void add_outer_product(gs_type b_type, const dense_product *p, tile t, int k, tile_float *sums) {
    const float *a = p->a + t.row * p->a_stride;
    tile_float b[LONE_VECTORS];
    GS_UNROLL
    for (int v = 0; v < t.vectors; v++) b[v] = load_b(b_type, p, k * p->b_stride + t.column + v * TILE_LANES);
    GS_UNROLL
    for (int r = 0; r < t.rows; r++) {
        const tile_float factor = tile_splat(a[r * p->a_stride + k]);
        GS_UNROLL
        for (int v = 0; v < t.vectors; v++)
            sums[r * t.vectors + v] = tile_multiply_add(factor, b[v], sums[r * t.vectors + v]);
    }
}

/* The next tile's rows of a may lie pages apart, where the CPU's own prefetcher does not follow. */
GS_INLINE void prefetch_next_rows(const dense_product *p, tile t, int k) {
    const uintptr_t own = (uintptr_t)(p->a + t.row * p->a_stride + k);
    for (int r = ROWS; r < 2 * ROWS; r++)
        __builtin_prefetch((const void *)(own + r * p->a_stride * sizeof *p->a), 0, 2);
}

/* The first rows' tiles each fetch their part, a few lines at a time: all at once, they would stall the arithmetic. */
GS_INLINE void prefetch_next_b(gs_type b_type, const dense_product *p, tile t, int k) {
    const int width = t.vectors * TILE_LANES, bytes = (int)gs_bytes_of(b_type, LINE_FLOATS * width);
    const uintptr_t from = (uintptr_t)p->next_b + gs_bytes_of(b_type, t.column * p->depth + k * width);
    const uintptr_t run = (uintptr_t)p->next_run;
    if (run) prefetch_across_pages(run, from - run, bytes);
    else prefetch_lines(from, bytes);
}

GS_INLINE void add_tile(gs_type b_type, const dense_product *p, tile t) {
    tile_float sums[ROWS * VECTORS];
    GS_UNROLL
    for (int r = 0; r < t.rows; r++) {
        GS_UNROLL
        for (int v = 0; v < t.vectors; v++) sums[r * t.vectors + v] = tile_load(place_in_c(p, t, r, v));
    }
    for (int k = 0; k < p->depth;) {
        if (t.rows == ROWS) prefetch_next_rows(p, t, k); /* the smaller tiles come last */
        if (p->next_b && !t.row) prefetch_next_b(b_type, p, t, k);
        for (const int end = GS_MIN(k + LINE_FLOATS, p->depth); k < end; k++) add_outer_product(b_type, p, t, k, sums);
    }
    GS_UNROLL
    for (int r = 0; r < t.rows; r++) {
        GS_UNROLL
        for (int v = 0; v < t.vectors; v++) tile_store(place_in_c(p, t, r, v), sums[r * t.vectors + v]);
    }
}

GS_INLINE void add_rows(gs_type b_type, const dense_product *p, int row, int rows, int columns, int vectors) {
    int column = 0;
    for (; column + vectors * TILE_LANES <= columns; column += vectors * TILE_LANES)
        add_tile(b_type, p, (tile){row, rows, column, vectors});
    if (vectors > 2) {
        for (; column < columns; column += DENSE_COLUMNS) add_tile(b_type, p, (tile){row, rows, column, 2});
    }
}

GS_INLINE void multiply(gs_type b_type, const dense_product p, int rows, int columns) {
    int row = 0;
    for (; row + ROWS <= rows; row += ROWS) {
        if (rows - row == 2 * FEWER_ROWS) break; /* two smaller tiles beat a full one and two lone rows */
        add_rows(b_type, &p, row, ROWS, columns, VECTORS);
    }
    for (; row + FEWER_ROWS <= rows; row += FEWER_ROWS) add_rows(b_type, &p, row, FEWER_ROWS, columns, 2);
    for (; row < rows; row++) add_rows(b_type, &p, row, 1, columns, LONE_VECTORS);
}

void gs_multiply_dense(gs_type b_type, const dense_product *product, int rows, int columns) {
    if (b_type == GS_F16) multiply(GS_F16, *product, rows, columns);
    else multiply(GS_F32, *product, rows, columns);
}
