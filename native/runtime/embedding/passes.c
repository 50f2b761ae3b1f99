#include "runtime/embedding/passes.h"

#include "format/finite.h"
#include "runtime/embedding/pooling.h"

/* Each text starts on a page of the cache. With this many, texts of 8 tokens fill a batch. */
enum { FEWEST_PAGES = 64 };

static int pages_for(int tokens) { return GS_CEIL_DIV(tokens, GS_PAGE_TOKENS); }

static int pooled_width(const gs_model *model) { return model->embedder.pooling_count * model->width; }

bool gs_passes_open(gs_passes *p, const gs_model *model, const gs_plan *plan, gs_runner *body, const gs_placed *placed,
                    gs_team *team, int length, char warning[GS_WARNING_BYTES]) {
    const gs_embedder *embedder = &model->embedder;
    const int rows = GS_MAX(length, GS_MAX_BATCH);
    p->model = model;
    p->body = body;
    p->page_capacity = GS_MAX(pages_for(length), FEWEST_PAGES);
    /* The cache holds only one layer, so full precision costs little. */
    const gs_extent extent = {1, p->page_capacity * GS_PAGE_TOKENS, rows, {{GS_F32, GS_F32}}, .is_packed = true};
    if (!gs_runner_open(body, plan, placed, team, extent, warning)) return false;
    p->batches = GS_NEW(&p->arena, gs_batch, GS_CEIL_DIV(rows, GS_MAX_BATCH));
    p->states = GS_NEW(&p->arena, float, (size_t)rows * model->width);
    p->pooled = p->head_output = GS_NEW(&p->arena, float, (size_t)GS_MAX_BATCH * embedder->head_width);
    p->text = (gs_text_tokens){GS_NEW(&p->arena, int32_t, length), GS_NEW(&p->arena, int32_t, length)};
    if (!p->text.ids || !p->text.types || !p->batches || !p->states || !p->head_output) return false;
    if (!embedder->head.step_count) return true;
    if (!gs_runner_open(&p->head, &embedder->head, NULL, team, (gs_extent){1, 1, GS_MAX_BATCH}, warning)) return false;
    p->pooled = gs_runner_input(&p->head, GS_POOLED).first;
    return true;
}

void gs_passes_close(gs_passes *p) {
    gs_runner_close(&p->head);
    gs_arena_free(&p->arena);
}

void gs_passes_begin(gs_passes *p, float *results) {
    p->rows = p->pages = p->count = 0;
    p->results = results;
}

static bool run_body(gs_passes *p) {
    const int count = GS_CEIL_DIV(p->rows, GS_MAX_BATCH);
    for (int i = 0; i < count; i++) p->batches[i].count = GS_MIN(p->rows - i * GS_MAX_BATCH, GS_MAX_BATCH);
    return gs_runner_run(p->body, p->batches, count, p->states);
}

bool gs_passes_finish(gs_passes *p) {
    const gs_model *model = p->model;
    const gs_embedder *embedder = &model->embedder;
    if (!p->count) return true;
    if (!run_body(p)) return false;
    for (int i = 0; i < p->count; i++) {
        const gs_range rows = p->text_rows[i];
        gs_pool(embedder, p->states + (size_t)rows.first * model->width,
                (gs_range){p->unpooled[i], rows.end - rows.first}, model->width,
                p->pooled + (size_t)i * pooled_width(model));
    }
    p->batches->count = p->count;
    if (embedder->head.step_count && !gs_runner_run(&p->head, p->batches, 1, p->head_output)) return false;
    if (!gs_are_finite(p->head_output, (size_t)p->count * embedder->head_width))
        return gs_fail_for_logits(model, false);
    const size_t result_width = GS_MAX(embedder->vector_width, 1);
    for (int i = 0; i < p->count; i++)
        gs_finish_result(embedder, p->head_output + (size_t)i * embedder->head_width, p->results + i * result_width);
    gs_passes_begin(p, p->results + p->count * result_width);
    return true;
}

/* A model with one type gives it to every token. */
static void fill_type_rows(const gs_passes *p, const gs_text_tokens *text) {
    const gs_weight *table = &p->model->embedder.token_types;
    if (!table->rows) return;
    const gs_rows rows = gs_runner_input(p->body, GS_TYPE_ROWS);
    for (int i = 0; i < text->count; i++) {
        const uint8_t *row = gs_weight_row(table, GS_MIN(text->types[i], table->rows - 1));
        gs_dequantize(table->type, row, table->columns, gs_row_at(rows, p->rows + i));
    }
}

bool gs_passes_add(gs_passes *p, const gs_text_tokens *text) {
    const int count = text->count, radius = p->model->embedder.window_radius;
    const bool fits = p->rows + count <= GS_MAX_BATCH && p->pages + pages_for(count) <= p->page_capacity;
    if (!fits && !gs_passes_finish(p)) return false;
    for (int i = 0, at = p->rows; i < count; i++, at++) {
        const gs_range whole = {0, count}, window = {GS_MAX(i - radius, 0), GS_MIN(i + radius + 1, count)};
        p->batches[at / GS_MAX_BATCH].rows[at % GS_MAX_BATCH] =
            (gs_row){text->ids[i], .sequence = p->pages, .index = i, .position = {i, i, i}, .groups = {whole, window}};
    }
    fill_type_rows(p, text);
    p->unpooled[p->count] = text->unpooled;
    p->text_rows[p->count++] = (gs_range){p->rows, p->rows + count};
    p->rows += count;
    p->pages += pages_for(count);
    return true;
}
