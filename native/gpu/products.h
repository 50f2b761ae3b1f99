/* The matmul and gated steps. Weights are decoded in registers or in a group's memory, never into the device's. */
#pragma once

#include <type_traits>

#include "gpu/rowwise.h"
#include "plan/product.h"

namespace gpu {

/* Rounds activations to int8 with a scale for each 32, as the CPU's kernels do. A warp takes one such run. */
struct Quantize {
    static constexpr int THREADS = 256;
    using Shared = Nothing;
    gs_rows in;
    Codes *pieces;
    size_t count; /* of the values in all rows */
    int columns;

    GS_DEVICE void operator()(Shared &) const {
        const size_t at = (size_t)group_x() * THREADS + thread_index();
        const float value = at < count ? gs_row_at(in, at / columns)[at % columns] : 0;
        const float limit = largest_lane(fabs(value));
        const float code = rint(value * (limit > 1e-30f ? 127 / limit : 0));
        const float scale = limit / 127 + sum_of_lanes(0 * value); /* keeps a NaN or an infinity from vanishing */
        const float total = sum_of_lanes<Codes::VALUES>(code);
        if (at >= count) return;
        Codes &piece = pieces[at / Codes::VALUES];
        ((int8_t *)piece.words)[at % Codes::VALUES] = (int8_t)code;
        if (at % Codes::VALUES) return;
        piece.scale = scale;
        piece.offset = scale * total;
    }
};

/* The rows of the output that one group works on, and which matrix of a stack they use. */
struct Bundle {
    int expert, first, count;
};

/* What both kernels share. Along x their groups take the matrices' rows, along y bundles of tokens, and along z heads.
 */
struct Product : gs_product {
    gs_rows in, out;
    int tokens;
    const Bundle *bundles; /* NULL: all tokens in order, and one matrix */
    const int *sources;    /* each token's row of `in`; NULL: its own */
    const Codes *quantized;
    int heads = 1; /* each has its own matrix of a stack, and its own columns of `in` and `out` */
    gs_rows lows;  /* like `out`, the products with the A of each part that has a low-rank term */

    struct Rows {
        int part, first, column; /* where the part starts in the output */
    };

    GS_DEVICE Rows own_rows(int size) const {
        Rows own = {0, group_x() * size, group_z() * parts->rows};
        while (own.first >= parts[own.part].rows) {
            const int rows = parts[own.part].rows;
            own = {own.part + 1, own.first - GS_ROUND_UP(rows, size), own.column + rows};
        }
        return own;
    }

    GS_DEVICE int last_part(const Rows &own) const { return is_gated ? 1 : own.part; }

    GS_DEVICE Bundle own_bundle(int size) const {
        return bundles ? bundles[group_y()]
                       : Bundle{group_z(), group_y() * size, GS_MIN(size, tokens - group_y() * size)};
    }

    /* Rows past the matrix repeat its last one, and their sums are never used. */
    static GS_DEVICE const uint8_t *weights_of(const gs_matrix &matrix, const Bundle &bundle, int row) {
        return matrix.data +
               ((size_t)bundle.expert * matrix.stack_rows + GS_MIN(row, matrix.rows - 1)) * gs_row_bytes(&matrix);
    }

    /* Likewise for tokens past the bundle. */
    GS_DEVICE size_t source_of(const Bundle &bundle, int token) const {
        token = bundle.first + GS_MIN(token, bundle.count - 1);
        return sources ? sources[token] : token;
    }

    template <class Piece> GS_DEVICE Piece activations(size_t source, int index) const {
        const int columns = parts->columns;
        if constexpr (std::is_same_v<Piece, Codes>)
            return quantized[(source * heads + group_z()) * (columns / Codes::VALUES) + index];
        else
            return decode<Floats>(GS_F32, (const uint8_t *)(gs_row_at(in, source) + group_z() * columns), columns,
                                  index);
    }

    /* The bias and the low-rank term. */
    GS_DEVICE float addend(int part, int expert, int row, int token) const {
        const gs_matrix &matrix = parts[part];
        const size_t stack_row = (size_t)expert * matrix.stack_rows + row;
        float sum = matrix.bias ? matrix.bias[stack_row] : 0;
        if (!matrix.low_rank.rank) return sum;
        const float *low = gs_row_at(lows, token) + group_z() * matrix.low_rank.rank;
        for (int earlier = 0; earlier < part; earlier++) low += parts[earlier].low_rank.rank;
        for (int k = 0; k < matrix.low_rank.rank; k++) sum += low[k] * scaled_b(matrix.low_rank, k, stack_row);
        return sum;
    }

    /* `gate` is the sum of the first part, if the step is gated. `sum` is that of the last. */
    GS_DEVICE void finish(const Rows &own, int expert, int row, int token, float gate, float sum) const {
        sum += addend(last_part(own), expert, row, token);
        const float result = activated(args, is_gated ? gate + addend(0, expert, row, token) : sum);
        if (args.activation == GS_CLAMPED_SWIGLU)
            sum = (sum > args.cap ? args.cap : sum < -args.cap ? -args.cap : sum) + 1;
        float &place = gs_row_at(out, token)[own.column + row];
        place = (is_gated ? result * sum : result) * scale + (accumulates ? place : 0);
    }
};

/* For generation, which waits on memory: a warp reads one row, once for all of a few tokens. */
struct RowProduct : Product {
    static constexpr int THREADS = 128, ROWS = THREADS / WARP, TOKENS = 4;
    using Shared = Nothing;

    template <class Piece>
    GS_DEVICE void add_row(gs_type type, const uint8_t *row, const Bundle &bundle, float (&sums)[TOKENS]) const {
        const int columns = parts->columns;
        size_t own_sources[TOKENS];
        GS_UNROLL
        for (int t = 0; t < TOKENS; t++) own_sources[t] = source_of(bundle, t);
        for (int index = thread_index() % WARP; index * Piece::VALUES < columns; index += WARP) {
            const Piece weights = decode<Piece>(type, row, columns, index);
            GS_UNROLL
            for (int t = 0; t < TOKENS; t++)
                if (t < bundle.count) sums[t] = add_dot(weights, activations<Piece>(own_sources[t], index), sums[t]);
        }
    }

    /* Each type gets a copy of the loop, in which it is a constant. */
    GS_DEVICE void add_row_of(gs_type type, const uint8_t *row, const Bundle &bundle, float (&sums)[TOKENS]) const {
#define AS_FLOATS(TYPE)                                                                                                \
    case TYPE: add_row<Floats>(TYPE, row, bundle, sums); break;
#define AS_CODES(TYPE)                                                                                                 \
    case TYPE: add_row<Codes>(TYPE, row, bundle, sums); break;
        switch (type) {
            GS_EACH_FLOAT_TYPE(AS_FLOATS)
            GS_EACH_QUANTIZED_TYPE(AS_CODES)
        }
#undef AS_FLOATS
#undef AS_CODES
    }

    GS_DEVICE void operator()(Shared &) const {
        const Bundle bundle = own_bundle(TOKENS);
        if (!bundle.count) return;
        const Rows own = own_rows(ROWS);
        const int row = own.first + thread_index() / WARP, lane = thread_index() % WARP;
        float gate = 0, sum = 0; /* lane t keeps token t's */
        for (int part = own.part; part <= last_part(own); part++) {
            const uint8_t *weights = weights_of(parts[part], bundle, row);
            float sums[TOKENS] = {};
            add_row_of(parts[part].type, weights, bundle, sums);
            gate = sum;
            GS_UNROLL
            for (int t = 0; t < TOKENS; t++) {
                const float total = t < bundle.count ? sum_of_lanes(sums[t]) : 0;
                if (t == lane) sum = total;
            }
        }
        if (lane < bundle.count && row < parts[own.part].rows)
            finish(own, bundle.expert, row, bundle.first + lane, gate, sum);
    }
};

/* For prompts, which wait on arithmetic: a group decodes a tile once, and each thread adds up 4 rows by 4 tokens. */
struct TileProduct : Product {
    static constexpr int THREADS = 256, ROWS = 64, TOKENS = ROWS, EACH = 4, SIDE = ROWS / EACH, DEPTH = 8;

    template <class Piece> struct Tile {
        Piece weights[DEPTH][ROWS + 1], activations[DEPTH][TOKENS + 1]; /* the odd length spreads a row over banks */
    };

    union Shared {
        Tile<Codes> codes;
        Tile<Floats> floats;
    };

    template <class Piece>
    GS_DEVICE void add_tiles(const gs_matrix &matrix, int first_row, const Bundle &bundle, Tile<Piece> &tile,
                             float (&sums)[EACH][EACH]) const {
        const int pieces = GS_CEIL_DIV(matrix.columns, Piece::VALUES);
        for (int first = 0; first < pieces; first += DEPTH) {
            const int depth = GS_MIN(DEPTH, pieces - first);
            for (int row = thread_index() / DEPTH, k = thread_index() % DEPTH; row < ROWS; row += THREADS / DEPTH) {
                if (k >= depth) continue;
                const uint8_t *weights = weights_of(matrix, bundle, first_row + row);
                tile.weights[k][row] = decode<Piece>(matrix.type, weights, matrix.columns, first + k);
                tile.activations[k][row] = activations<Piece>(source_of(bundle, row), first + k);
            }
            sync_group();
            for (int k = 0; k < depth; k++) {
                GS_UNROLL
                for (int i = 0; i < EACH * EACH; i++) {
                    const int t = i / EACH, r = i % EACH;
                    sums[t][r] = add_dot(tile.weights[k][thread_index() % SIDE + r * SIDE],
                                         tile.activations[k][thread_index() / SIDE + t * SIDE], sums[t][r]);
                }
            }
            sync_group();
        }
    }

    GS_DEVICE void operator()(Shared &shared) const {
        const Bundle bundle = own_bundle(TOKENS);
        if (!bundle.count) return;
        const Rows own = own_rows(ROWS);
        float gates[EACH][EACH] = {}, sums[EACH][EACH] = {};
        for (int part = own.part; part <= last_part(own); part++) {
            GS_UNROLL
            for (int i = 0; i < EACH * EACH; i++) {
                gates[i / EACH][i % EACH] = sums[i / EACH][i % EACH];
                sums[i / EACH][i % EACH] = 0;
            }
            if (gs_is_float(parts[part].type)) add_tiles(parts[part], own.first, bundle, shared.floats, sums);
            else add_tiles(parts[part], own.first, bundle, shared.codes, sums);
        }
        float results[2][EACH * EACH]; /* in memory, so that one copy of the activations' code serves them all */
        memcpy(results[0], gates, sizeof gates);
        memcpy(results[1], sums, sizeof sums);
        GS_LOOP
        for (int i = 0; i < EACH * EACH; i++) {
            const int token = thread_index() / SIDE + i / EACH * SIDE,
                      row = own.first + thread_index() % SIDE + i % EACH * SIDE;
            if (token < bundle.count && row < parts[own.part].rows)
                finish(own, bundle.expert, row, bundle.first + token, results[0][i], results[1][i]);
        }
    }
};

inline int bundle_size(int tokens) { return tokens <= RowProduct::TOKENS ? RowProduct::TOKENS : TileProduct::TOKENS; }

template <class Kernel> void launch_product(Launcher &launch, const Product &product, int bundles) {
    int groups = 0;
    for (int i = 0; i < gs_output_parts(&product); i++) groups += GS_CEIL_DIV(product.parts[i].rows, Kernel::ROWS);
    launch(Kernel{product}, groups, bundles, product.heads);
}

/* The size of the bundles follows from the frame's count. */
inline void launch_fitting(Launcher &launch, const Product &product, int bundles) {
    if (bundle_size(launch.frame.count) == RowProduct::TOKENS) launch_product<RowProduct>(launch, product, bundles);
    else launch_product<TileProduct>(launch, product, bundles);
}

/* Multiplies the same tokens by each part's A, which has no rows if the part has no low-rank term. */
inline gs_rows project(Launcher &launch, Product product, int bundles) {
    size_t width = 0;
    for (int i = 0; i < product.part_count; i++) {
        product.parts[i] = gs_a_of(&product.parts[i]);
        width += (size_t)product.heads * product.parts[i].rows;
    }
    if (!width) return {};
    product.out = {launch.take<float>(product.tokens * width), width};
    product.is_gated = product.accumulates = false;
    product.args = {GS_IDENTITY};
    product.scale = 1;
    launch_fitting(launch, product, bundles);
    return product.out;
}

/* `in` has `in_rows` rows. */
inline void multiply(Launcher &launch, Product product, int in_rows, int bundles) {
    product.lows = project(launch, product, bundles);
    bool quantizes = false;
    for (int i = 0; i < product.part_count; i++) quantizes |= !gs_is_float(product.parts[i].type);
    if (quantizes) {
        const int columns = product.heads * product.parts->columns;
        const size_t count = (size_t)in_rows * columns;
        Codes *pieces = launch.take<Codes>(count / Codes::VALUES);
        launch(Quantize{product.in, pieces, count, columns}, (int)GS_CEIL_DIV(count, Quantize::THREADS));
        product.quantized = pieces;
    }
    launch_fitting(launch, product, bundles);
}

inline void start_product(Launcher &launch, const gs_step &step, bool is_gated) {
    const int tokens = launch.frame.count;
    Product product = {gs_step_product(&step, is_gated), launch.rows(step.in[0]), launch.rows(step.out), tokens};
    product.heads = step.weights->count;
    multiply(launch, product, tokens, GS_CEIL_DIV(tokens, bundle_size(tokens)));
}

inline void start_matmul(Launcher &launch, const gs_step &step) { start_product(launch, step, false); }

inline void start_gated(Launcher &launch, const gs_step &step) { start_product(launch, step, true); }

} // namespace gpu
