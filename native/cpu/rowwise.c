/* The light steps, which take one token's row at a time. */
#include "cpu/activate.h"
#include "cpu/decode.h"
#include "cpu/steps.h"
#include "plan/ngrams.h"

/* Adds the term of `count` values of a table's row, from column `first` on. */
static void add_low_rank(const gs_weight *table, int row, int first, int count, float *values) {
    const gs_low_rank *term = &table->low_rank;
    for (size_t k = 0; k < (size_t)term->rank; k++) {
        float a[SPAN], b;
        gs_dequantize(term->type, term->a + gs_bytes_of(term->type, k * table->columns + first), count, a);
        gs_dequantize(term->type, term->b + gs_bytes_of(term->type, k * term->b_stride + row), 1, &b);
        for (int i = 0; i < count; i++) values[i] += b * term->scales[k] * a[i];
    }
}

static void gather_row(const gs_step *step, const gs_row *row, float *out) {
    const gs_weight *table = &step->weights[GS_TABLE];
    const gs_gather_args args = step->args.gather;
    const float *embedding = gs_embedding_for(step, row);
    const int chosen = args.by_position ? row->position[0] : row->token;
    const uint8_t *data = table->rows ? gs_weight_row(table, chosen) : NULL;
    const float scale = embedding ? step->scale : step->scale * args.table_scale;
    for (int first = 0; first < step->out.width; first += SPAN) {
        const int count = GS_MIN(SPAN, step->out.width - first);
        float values[SPAN];
        if (embedding) memcpy(values, embedding + first, count * sizeof *values);
        else if (data) gs_dequantize(table->type, data + gs_bytes_of(table->type, first), count, values);
        else memset(values, 0, count * sizeof *values);
        if (!embedding) add_low_rank(table, chosen, first, count, values);
        for (int i = 0; i < count; i++) out[first + i] = values[i] * scale + (step->accumulates ? out[first + i] : 0);
    }
}

static void gather(const gs_step *step, const gs_frame *frame, gs_worker *worker) {
    const gs_rows out = gs_rows_of(frame, step->out);
    const gs_range mine = gs_share(worker, gs_step_rows(step, frame->batch));
    for (int t = mine.first; t < mine.end; t++) gather_row(step, &frame->batch->rows[t], gs_row_at(out, t));
}

/* Heads are shared out too, since each row of a large table may have to come from the disk. */
static void ngrams(const gs_step *step, const gs_frame *frame, gs_worker *worker) {
    const gs_weight *table = &step->weights[GS_TABLE];
    const int heads = step->out.width / table->columns;
    const gs_range mine = gs_share(worker, heads * gs_step_rows(step, frame->batch));
    for (int item = mine.first; item < mine.end; item++) {
        const int t = item / heads, head = item % heads;
        gs_dequantize(table->type, gs_ngram_row(&step->args.ngrams, step->weights, &frame->batch->rows[t], head),
                      table->columns, gs_row_at(gs_rows_of(frame, step->out), t) + head * table->columns);
    }
}

static void angles(const gs_step *step, const gs_frame *frame, gs_worker *worker) {
    const float *axes = gs_floats_of(&step->weights[GS_AXES]);
    const gs_range mine = gs_share(worker, gs_step_rows(step, frame->batch));
    for (int t = mine.first; t < mine.end; t++) {
        const gs_row *row = &frame->batch->rows[t];
        const float *frequencies = gs_floats_of(&step->weights[row->is_long ? GS_LONG_FREQUENCIES : GS_FREQUENCIES]);
        float *out = gs_row_at(gs_rows_of(frame, step->out), t);
        for (int i = 0; i < step->out.width / 2; i++) {
            const double angle = (double)row->position[(int)axes[i]] * frequencies[i];
            out[2 * i] = (float)(step->args.angles.magnitude * cos(angle));
            out[2 * i + 1] = (float)(step->args.angles.magnitude * sin(angle));
        }
    }
}

static float mean_of(const float *values, int count) {
    vfloat total = splat(0);
    for (int i = 0; i < count; i += LANES) total += load_some(values + i, count - i);
    return sum_of_lanes(total) / (float)count;
}

void gs_norm_row(const gs_norm *given, const float *in, float *out, int width) {
    const gs_norm norm = *given; /* a copy, which the stores cannot change */
    const float mean = norm.args.centers ? mean_of(in, width) : 0;
    vfloat squares = splat(0);
    for (int i = 0; i < width; i += LANES) {
        vfloat v = pick(lane_numbers() < width - i, load_some(in + i, width - i) - mean, splat(0));
        squares = multiply_add(v, v, squares);
    }
    const float inverse = 1 / sqrtf(sum_of_lanes(squares) / (float)width + norm.args.epsilon);
    for (int i = 0; i < width; i += LANES) {
        vfloat v = (load_some(in + i, width - i) - mean) * inverse;
        if (norm.gain) v *= load_some(norm.gain + i, width - i);
        if (norm.shift) v += load_some(norm.shift + i, width - i);
        v *= norm.scale;
        if (norm.accumulates) v += load_some(out + i, width - i);
        store_some(out + i, v, width - i);
    }
}

static void norm(const gs_step *step, const gs_frame *frame, gs_worker *worker) {
    gs_norm own = {NULL, NULL, step->args.norm, step->scale, step->accumulates};
    const gs_rows in = gs_rows_of(frame, step->in[0]), out = gs_rows_of(frame, step->out);
    const int width = own.args.group ? own.args.group : step->out.width, groups = step->out.width / width;
    const gs_range mine = gs_share(worker, groups * gs_step_rows(step, frame->batch));
    for (int item = mine.first; item < mine.end; item++) {
        const int t = item / groups, first = item % groups * width;
        own.gain = gs_floats_for_group(&step->weights[GS_GAIN], first);
        own.shift = gs_floats_for_group(&step->weights[GS_SHIFT], first);
        gs_norm_row(&own, gs_row_at(in, t) + first, gs_row_at(out, t) + first, width);
    }
}

static void multiply_row(const gs_step *step, const float *in, const float *factors, float *out) {
    const gs_product_args args = step->args.product;
    const int width = step->out.width, factor_count = step->in[1].width;
    const vfloat for_all = factor_count ? activated(args, splat(*factors)) : splat(1);
    for (int i = 0; i < width; i += LANES) {
        const vfloat factor = factor_count > 1 ? activated(args, load_some(factors + i, width - i)) : for_all;
        vfloat v = load_some(in + i, width - i) * factor * step->scale;
        if (step->accumulates) v += load_some(out + i, width - i);
        store_some(out + i, v, width - i);
    }
}

static void multiply(const gs_step *step, const gs_frame *frame, gs_worker *worker) {
    const gs_rows in = gs_rows_of(frame, step->in[0]), out = gs_rows_of(frame, step->out);
    const gs_range mine = gs_share(worker, gs_step_rows(step, frame->batch));
    for (int t = mine.first; t < mine.end; t++)
        multiply_row(step, gs_row_at(in, t), gs_rows_in(frame->buffers, step->in[1], frame->first_row + t).first,
                     gs_row_at(out, t));
}

float gs_dot(const float *a, const float *b, int count) {
    vfloat sums = splat(0);
    int i = 0;
    for (; i + LANES <= count; i += LANES) sums = multiply_add(load(a + i), load(b + i), sums);
    if (i < count) sums = multiply_add(load_some(a + i, count - i), load_some(b + i, count - i), sums);
    return sum_of_lanes(sums);
}

static void similarity(const gs_step *step, const gs_frame *frame, gs_worker *worker) {
    const gs_rows firsts = gs_rows_of(frame, step->in[0]), seconds = gs_rows_of(frame, step->in[1]);
    const int heads = step->out.width, size = step->in[0].width / heads;
    const gs_range mine = gs_share(worker, heads * gs_step_rows(step, frame->batch));
    for (int item = mine.first; item < mine.end; item++) {
        const int t = item / heads, head = item % heads;
        const float dot = gs_dot(gs_row_at(firsts, t) + head * size, gs_row_at(seconds, t) + head * size, size);
        gs_row_at(gs_rows_of(frame, step->out), t)[head] = gs_similarity(dot, size);
    }
}

static void join(const gs_step *step, const gs_frame *frame, gs_worker *worker) {
    const gs_join_args args = step->args.join;
    const gs_rows firsts = gs_rows_of(frame, step->in[0]), seconds = gs_rows_of(frame, step->in[1]);
    const int size = args.first_size + args.second_size, heads = step->out.width / size;
    const gs_range mine = gs_share(worker, heads * gs_step_rows(step, frame->batch));
    for (int item = mine.first; item < mine.end; item++) {
        const int t = item / heads, head = item % heads;
        float *out = gs_row_at(gs_rows_of(frame, step->out), t) + head * size;
        memcpy(out, gs_row_at(firsts, t) + head * args.first_step, args.first_size * sizeof *out);
        if (args.second_size)
            memcpy(out + args.first_size, gs_row_at(seconds, t) + head * args.second_step,
                   args.second_size * sizeof *out);
    }
}

/* Rows move up in order, so each worker takes its own columns of all of them. */
static void select_rows(const gs_step *step, const gs_frame *frame, gs_worker *worker) {
    const gs_rows rows = gs_rows_of(frame, step->out);
    const gs_range mine = gs_share(worker, step->out.width);
    for (int t = 0; t < frame->batch->selected_count; t++)
        if (frame->batch->selected[t] != t)
            memcpy(gs_row_at(rows, t) + mine.first, gs_row_at(rows, frame->batch->selected[t]) + mine.first,
                   (mine.end - mine.first) * sizeof(float));
}

const gs_kernel KERNEL(gather) = {gather};
const gs_kernel KERNEL(ngrams) = {ngrams};
const gs_kernel KERNEL(angles) = {angles};
const gs_kernel KERNEL(norm) = {norm};
const gs_kernel KERNEL(multiply) = {multiply};
const gs_kernel KERNEL(similarity) = {similarity};
const gs_kernel KERNEL(join) = {join};
const gs_kernel KERNEL(select) = {select_rows};
