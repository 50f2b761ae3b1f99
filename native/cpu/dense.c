#include "cpu/dense.h"

/* A tile's sums take three quarters of the registers. A row that is left over gets as many as fit in 64 columns, the
 * usual size of a head. */
#if TILE_LANES == 16 || defined(__aarch64__)
enum { VECTORS = 4 };
#else
enum { VECTORS = 2 };
#endif
enum { ROWS = 6, FEWER_ROWS = 4, LONE_VECTORS = GS_MIN(8, 64 / TILE_LANES), LINE_FLOATS = 16 };

/* For each row r and each vector v of a tile. */
#define EACH_SUM(...)                                                                                                  \
    GS_UNROLL                                                                                                          \
    for (int r = 0; r < rows; r++) {                                                                                   \
        GS_UNROLL                                                                                                      \
        for (int v = 0; v < vectors; v++) __VA_ARGS__;                                                                 \
    }

GS_INLINE tile_float load_b(gs_type type, const dense_product *p, size_t at) {
    return type == GS_F16 ? tile_load_halves((const gs_half *)p->b + at) : tile_load((const float *)p->b + at);
}

GS_INLINE void add_tile(gs_type b_type, const dense_product *p, int row, int rows, int column, int vectors) {
    float *c = p->c + row * p->c_stride + column;
    const float *a = p->a + row * p->a_stride;
    tile_float sums[ROWS * VECTORS], b[LONE_VECTORS];
    EACH_SUM(sums[r * vectors + v] = tile_load(c + r * p->c_stride + v * TILE_LANES))
    for (int k = 0; k < p->depth;) {
        /* The next tile's rows of `a` may lie pages apart, where the CPU's own prefetcher does not follow. */
        for (int r = ROWS; rows == ROWS && r < 2 * ROWS; r++)
            __builtin_prefetch((const void *)((uintptr_t)(a + k) + r * p->a_stride * sizeof *a), 0, 2);
        for (const int end = rows == ROWS ? GS_MIN(k + LINE_FLOATS, p->depth) : p->depth; k < end; k++) {
            GS_UNROLL
            for (int v = 0; v < vectors; v++) b[v] = load_b(b_type, p, k * p->b_stride + column + v * TILE_LANES);
            EACH_SUM(sums[r * vectors + v] =
                         tile_multiply_add(tile_splat(a[r * p->a_stride + k]), b[v], sums[r * vectors + v]))
        }
    }
    EACH_SUM(tile_store(c + r * p->c_stride + v * TILE_LANES, sums[r * vectors + v]))
}

GS_INLINE void add_rows(gs_type b_type, const dense_product *p, int row, int rows, int columns, int vectors) {
    int column = 0;
    for (; column + vectors * TILE_LANES <= columns; column += vectors * TILE_LANES)
        add_tile(b_type, p, row, rows, column, vectors);
    for (; vectors > 2 && column < columns; column += DENSE_COLUMNS) add_tile(b_type, p, row, rows, column, 2);
}

GS_INLINE void multiply(gs_type b_type, const dense_product p, int rows, int columns) {
    int row = 0;
    for (; row + ROWS <= rows && rows - row != 2 * FEWER_ROWS; row += ROWS) {
        add_rows(b_type, &p, row, ROWS, columns, VECTORS);
    }
    for (; row + FEWER_ROWS <= rows; row += FEWER_ROWS) add_rows(b_type, &p, row, FEWER_ROWS, columns, 2);
    for (; row < rows; row++) add_rows(b_type, &p, row, 1, columns, LONE_VECTORS);
}

void gs_multiply_dense(gs_type b_type, const dense_product *product, int rows, int columns) {
    if (b_type == GS_F16) multiply(GS_F16, *product, rows, columns);
    else multiply(GS_F32, *product, rows, columns);
}
