/* The steps that work on one row at a time, in float32. */
#pragma once

static void embed(const Pass *pass, const Step *step, int64_t token) {
    float *out = row_of(matrix(pass, step->out), token);
    const Matrix table = matrix(pass, step->weight);
    const int64_t id = pass->rows[token].token, n = step->width;
    if (is_packed(table.format)) unpack_row(out, table, id, n);
    else for (int64_t i = 0; i < n; i += LANES) store_at(out, i, n, load_at(row_of(table, id), i, n, table.format));
}

static void copy(const Pass *pass, const Step *step, int64_t token) {
    const int32_t *order = (const int32_t *)matrix(pass, step->weight).data;
    const float *x = row_of(matrix(pass, step->x), token);
    float *out = row_of(matrix(pass, step->out), token);
    if (!order) memcpy(out, x, step->width * sizeof *x);
    else for (int64_t i = 0; i < step->width; i++) out[i] = x[order[i]];
}

static void unzip(const Pass *pass, const Step *step, int64_t token) {
    const float *x = row_of(matrix(pass, step->x), token);
    float *out = row_of(matrix(pass, step->out), token);
    for (int64_t part = 0, n = step->width; part < step->count; part++)
        memcpy(out + (part % 2 * step->count / 2 + part / 2) * n, x + part * n, n * sizeof *x);
}

static void add(const Pass *pass, const Step *step, int64_t token) {
    const Matrix gates = matrix(pass, step->weight);
    const float *y = row_of(matrix(pass, step->y), token);
    const float share = gates.data ? 1 / (1 + expf(-*(float *)row_of(gates, token))) : 1;
    float *x = row_of(matrix(pass, step->x), token);
    for (int64_t i = 0, n = step->width; i < n; i += LANES)
        store_at(x, i, n, load_at(x, i, n, FLOAT32) + load_at(y, i, n, FLOAT32) * share);
}

static void rescale(const Pass *pass, const Step *step, int64_t token) {
    const Matrix weight = matrix(pass, step->weight);
    const float factor = weight.data ? value_at(weight, 0) : (float)step->scale;
    float *x = row_of(matrix(pass, step->x), token);
    for (int64_t i = 0, n = step->width; i < n; i += LANES) store_at(x, i, n, load_at(x, i, n, FLOAT32) * factor);
}

static void cap(const Pass *pass, const Step *step, int64_t token) {
    const float limit = step->scale;
    float *x = row_of(matrix(pass, step->x), token);
    for (int64_t i = 0, n = step->width; i < n; i += LANES)
        store_at(x, i, n, limit - 2 * limit / (1.0f + exp_of(load_at(x, i, n, FLOAT32) * (2 / limit))));
}

static void add_bias(const Pass *pass, const Step *step, int64_t token) {
    const Matrix bias = matrix(pass, step->weight);
    float *x = row_of(matrix(pass, step->x), token);
    for (int64_t i = 0, n = step->width; i < n; i += LANES)
        store_at(x, i, n, load_at(x, i, n, FLOAT32) + load_at(bias.data, i, n, bias.format));
}

static void norm(const Pass *pass, const Step *step, int64_t token) {
    const Matrix weight = matrix(pass, step->weight);
    const int64_t n = step->width;
    float *x = row_of(matrix(pass, step->x), token), *out = row_of(matrix(pass, step->out), token);
    for (int64_t part = 0; part < step->count; part++, x += n, out += n) {
        floats squares = {0};
        for (int64_t i = 0; i < n; i += LANES)
            squares = fused(load_at(x, i, n, FLOAT32), load_at(x, i, n, FLOAT32), squares);
        const float factor = 1 / sqrtf(sum_lanes(squares) / n + (float)step->eps);
        for (int64_t i = 0; i < n; i += LANES) {
            const floats scales = load_at(weight.data, i, n, weight.format) + (float)step->centred;
            store_at(out, i, n, load_at(x, i, n, FLOAT32) * factor * scales);
        }
    }
}

static void rotate(const Pass *pass, const Step *step, int64_t token) {
    const Matrix table = matrix(pass, step->weight);
    const int64_t half = table.stride / (2 * sizeof(float));
    const float *cosines = row_of(table, pass->rows[token].position), *sines = cosines + half;
    float *x = row_of(matrix(pass, step->x), token);
    for (int64_t head = 0; head < step->count; head++, x += step->width)
        for (int64_t i = 0; i < half; i++) {
            const float low = x[i], high = x[half + i];
            x[i] = low * cosines[i] - high * sines[i];
            x[half + i] = high * cosines[i] + low * sines[i];
        }
}

static void apply_gate(float *out, const float *gates, const float *ups, int64_t n, Activation activation) {
    for (int64_t i = 0; i < n; i += LANES) {
        const floats gate = load_at(gates, i, n, FLOAT32), top = activation == SIGMOID ? spread(1) : gate;
        /* GELU's (1 + tanh(u)) / 2 is sigmoid(2u), and the first factor is 2 sqrt(2 / pi). */
        const floats inner = activation == GELU ? 1.59576912f * (gate + 0.044715f * gate * gate * gate) : gate;
        store_at(out, i, n, top / (1.0f + exp_of(-inner)) * load_at(ups, i, n, FLOAT32));
    }
}

static void gate(const Pass *pass, const Step *step, int64_t token) {
    float *x = row_of(matrix(pass, step->x), token);
    apply_gate(x, x, row_of(matrix(pass, step->y), token), step->width, step->activation);
}

/* Most blocks of a row hold nothing above the lowest logit that is kept so far, and are passed over. */
static void top(const Pass *pass, const Step *step, int64_t token) {
    const float *x = row_of(matrix(pass, step->x), token);
    float *values = row_of(matrix(pass, step->out), token), *ids = values + step->count;
    const int64_t last = step->count - 1, n = step->width;
    for (int64_t k = 0; k <= last; k++) values[k] = -INFINITY, ids[k] = 0;
    for (int64_t first = 0; first < n; first += 128) {
        const int64_t end = least(first + 128, n);
        if (highest(x + first, end - first) <= values[last]) continue;
        for (int64_t i = first, k; i < end; i++) {
            if (!(x[i] > values[last])) continue;
            for (k = last; k > 0 && x[i] > values[k - 1]; k--) values[k] = values[k - 1], ids[k] = ids[k - 1];
            values[k] = x[i], ids[k] = i;
        }
    }
    const float best = values[0], log_total = logf(sum_exp(x, n, best, 1, NULL));
    for (int64_t k = 0; k <= last; k++) values[k] = values[k] - best - log_total;
}
