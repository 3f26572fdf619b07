/* A mixture of experts. A pair is a row with one of the experts that it chose.
 *
 * Pairs are sorted by their experts, so each chosen expert is one matmul, and its weights are read once. All the
 * matmuls of a step share its jobs. A pair's result does not depend on the other pairs, and a row adds its pairs in
 * the order of its choices. So a row gets the same bits in any pass.
 */
#pragma once

/* The chosen experts, and their pairs. Each thread makes its own copy, which saves a barrier. */
typedef struct Routes {
    int64_t chosen;
    int32_t *experts; /* [chosen] */
    int32_t *starts;  /* [chosen + 1]: each one's first pair */
    int32_t *jobs;    /* [chosen + 1]: each one's first job, in the step in hand */
    int32_t *rows;    /* [pairs] */
    int32_t *places;  /* [rows, choices]: the pair of each choice */
} Routes;

INLINE int64_t pairs_of(const Pass *pass, const Step *step) { return pass->row_count * step->choices; }

static int64_t routes_bytes(const Pass *pass, const Step *step) {
    return pieces(sizeof(Routes) + sizeof(int32_t) * (4 * (step->experts + 1) + 2 * pairs_of(pass, step)), LINE) * LINE;
}

/* An odd number of lines, so that a tile's rows fall into different cache sets. */
INLINE int64_t pair_bytes(const Step *step) { return (pieces(step->count * sizeof(float), LINE) | 1) * LINE; }

INLINE Matrix pair_outputs(const Worker *w, const Step *step) { return (Matrix){w->pairs, pair_bytes(step), FLOAT32}; }

/* A row's choices, as TOP gives them: their log-probabilities, and then their experts. */
INLINE const float *choices_of(const Pass *pass, const Step *step, int64_t row) {
    return row_of(matrix(pass, step->y), row);
}

static void sort_pairs(const Pass *pass, const Step *step, Routes *r) {
    const int64_t all = step->experts, k = step->choices;
    r->experts = (int32_t *)(r + 1), r->starts = r->experts + all + 1, r->jobs = r->starts + all + 1;
    int32_t *next = memset(r->jobs + all + 1, 0, all * sizeof *next); /* each expert's count, and then its next pair */
    r->rows = next + all + 1, r->places = r->rows + pairs_of(pass, step);
    for (int64_t row = 0; row < pass->row_count; row++)
        for (int64_t j = 0; j < k; j++) next[(int64_t)choices_of(pass, step, row)[k + j]]++;
    r->chosen = r->starts[0] = 0;
    for (int64_t expert = 0; expert < all; expert++) {
        if (!next[expert]) continue;
        r->experts[r->chosen] = expert, r->starts[r->chosen + 1] = r->starts[r->chosen] + next[expert];
        next[expert] = r->starts[r->chosen++];
    }
    for (int64_t row = 0; row < pass->row_count; row++)
        for (int64_t j = 0; j < k; j++) {
            const int32_t pair = r->places[row * k + j] = next[(int64_t)choices_of(pass, step, row)[k + j]]++;
            r->rows[pair] = row;
        }
}

/* The matmul of the i-th chosen expert. Its prepared input follows those of the earlier ones. */
INLINE Product expert_product(const Worker *w, const Step *step, int64_t i) {
    const Routes *r = w->routes;
    Product p = product_of(w, step, r->starts[i + 1] - r->starts[i]);
    p.weight.data = row_of(p.weight, r->experts[i] * (is_packed(p.weight.format) ? p.outputs / PANEL : p.outputs));
    p.x += (r->starts[i] + i) * prepared_bytes(0, p.width);
    p.out = pair_outputs(w, step), p.out.data = row_of(p.out, r->starts[i]);
    return p;
}

static void multiply_experts(Worker *w, const Step *step) {
    const Routes *r = w->routes;
    r->jobs[0] = 0;
    for (int64_t i = 0; i < r->chosen; i++) r->jobs[i + 1] = r->jobs[i] + jobs_of(expert_product(w, step, i));
    for (int64_t job, i = 0; (job = next_job(w, r->jobs[r->chosen])) >= 0;) {
        while (job >= r->jobs[i + 1]) i++;
        while (job < r->jobs[i]) i--;
        w->next--; /* the matmul takes that job again */
        multiply(w, expert_product(w, step, i), (Jobs){r->jobs[i], r->jobs[i + 1], r->jobs[r->chosen]});
    }
}

/* EXPERTS_IN takes a pair's input from its row. EXPERTS_OUT takes it from the pair's gate and up, which the step
 * before it has made. */
static void experts(Worker *w, const Step *step) {
    const Pass *pass = w->pass;
    const Routes *r = w->routes;
    if (step->op == EXPERTS_IN) sort_pairs(pass, step, w->routes);
    const int64_t pairs = pairs_of(pass, step), end = first_job(w, w->thread + 1, pairs);
    for (int64_t pair = first_job(w, w->thread, pairs), i = 0; pair < end; pair++) {
        while (pair >= r->starts[i + 1]) i++;
        float *x = step->op == EXPERTS_IN ? row_of(matrix(pass, step->x), r->rows[pair])
                                          : row_of(pair_outputs(w, step - 1), pair);
        if (step->op == EXPERTS_OUT) apply_gate(x, x, x + step->width, step->width, step->activation);
        const Product p = expert_product(w, step, i);
        prepare((char *)p.x, pair - r->starts[i], p.all_tokens, x, p.width, p.weight.format);
    }
    wait_for_all(w, NULL, 0);
    multiply_experts(w, step);
}

/* It follows EXPERTS_OUT. */
static void mix(const Worker *w, const Step *step, int64_t row) {
    const int64_t k = step->choices, n = step->width;
    const float *choices = choices_of(w->pass, step, row);
    const Matrix scales = matrix(w->pass, step->weight);
    float *out = memset(row_of(matrix(w->pass, step->out), row), 0, n * sizeof *out), total = !step->renormalises;
    for (int64_t j = 0; step->renormalises && j < k; j++) total += expf(choices[j]);
    for (int64_t j = 0; j < k; j++) {
        const float *y = row_of(pair_outputs(w, step - 1), w->routes->places[row * k + j]);
        const float share = expf(choices[j]) / total * (scales.data ? value_at(scales, choices[k + j]) : 1);
        for (int64_t i = 0; i < n; i += LANES)
            store_at(out, i, n, fused(spread(share), load_at(y, i, n, FLOAT32), load_at(out, i, n, FLOAT32)));
    }
}
