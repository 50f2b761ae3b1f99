#include "runtime/images/positions.h"

enum { AT_ONCE = 256 }; /* whole blocks of every type */

/* The two lines of the table that a line of patches lies between. */
typedef struct {
    int lines[2];
    float shares[2];
} neighbours;

static neighbours neighbours_of(int index, int count, int side) {
    const double place = (double)index * (side - 1) / GS_MAX(count - 1, 1);
    const int first = (int)place;
    const float beyond = (float)(place - first);
    return (neighbours){{first, GS_MIN(first + 1, side - 1)}, {1 - beyond, beyond}};
}

static void add_row(const gs_weight *table, int row, float share, float *sum) {
    for (int first = 0; first < table->columns; first += AT_ONCE) {
        const int count = GS_MIN(AT_ONCE, table->columns - first);
        float values[AT_ONCE];
        gs_dequantize(table->type, gs_weight_row(table, row) + gs_bytes_of(table->type, first), count, values);
        for (int i = 0; i < count; i++) sum[first + i] += share * values[i];
    }
}

void gs_add_interpolated_position(const gs_projector *projector, gs_size patches, int x, int y, float *features) {
    const int side = projector->table_side;
    const neighbours rows = neighbours_of(y, patches.height, side), columns = neighbours_of(x, patches.width, side);
    for (int r = 0; r < 2; r++)
        for (int c = 0; c < 2; c++)
            add_row(&projector->interpolated_positions, rows.lines[r] * side + columns.lines[c],
                    rows.shares[r] * columns.shares[c], features);
}
