/* The gated delta rule, with its short convolution. `recurrence.py` has the arithmetic, and `scan.py` the nodes.
 *
 * A job is one value head of one sequence, and takes that sequence's nodes in order. Each node reads the state that
 * its parent left, and only a node with children writes one. A token goes through the same arithmetic as a row of a
 * tree, in a prompt, or later from the journal. So all three give the same bits.
 */
#pragma once

enum {
    STATE_STRIP = 32, /* columns of a state. They are independent, and so many fit the L1 cache */
    STRIP_VECTORS = STATE_STRIP / LANES,
    WAYS = LANES == 16 ? 2 : 1, /* sums that take turns over the keys, so that none waits for its last term */
    SCANNED = 16,               /* nodes that go through one strip before the next */
};

/* The step's further operands. */
enum { LOG_RATES, TIME_BIASES, STATES, JOURNAL, NODES };

/* A head's queries, keys and values follow each other, each padded to whole strips. */
typedef struct {
    int64_t sizes[3], places[3], width;
} Parts;

INLINE Parts parts_of(const Step *step) {
    const int64_t keys = pieces(step->width, STATE_STRIP) * STATE_STRIP;
    return (Parts){{step->width, step->width, step->value_width}, {0, keys, 2 * keys},
                   2 * keys + pieces(step->value_width, STATE_STRIP) * STATE_STRIP};
}

INLINE const Node *nodes_of(const Pass *pass, const Step *step) { return (Node *)matrix(pass, step->more[NODES]).data; }

INLINE int64_t state_bytes(const Pass *pass, const Step *step) {
    return pieces(step->width, STATE_STRIP) * STATE_STRIP * matrix(pass, step->more[STATES]).stride;
}

/* The convolution's weights by tap, some nodes' parts, and the states of the nodes that still have children to come. */
static int64_t delta_rule_bytes(const Pass *pass, const Step *step) {
    int64_t states = 0;
    for (const Node *node = nodes_of(pass, step); node->sequence >= 0; node++) states = most(states, node->target);
    return (step->window + SCANNED) * parts_of(step).width * sizeof(float) + states * state_bytes(pass, step);
}

/* What a node brings to a head, beside its parts. */
typedef struct {
    float decay, beta, overlap; /* the last is the dot product of its query and its key */
} Gates;

INLINE const float *input_of(const Pass *pass, const Step *step, const Node *node) {
    return node->row >= 0 ? row_of(matrix(pass, step->x), node->row)
                          : row_of(matrix(pass, step->more[JOURNAL]), ~node->row);
}

INLINE float dot(const float *a, const float *b, int64_t n) {
    floats sums = {0};
    for (int64_t i = 0; i < n; i += LANES) sums = fused(load(a + i), load(b + i), sums);
    return sum_lanes(sums);
}

/* A node's parts, from the `channels` at which they begin: convolved, activated, and normalised. */
static void convolve(float *out, const Pass *pass, const Step *step, const Node *node, const float *taps,
                     const int64_t *channels) {
    const Parts parts = parts_of(step);
    memset(out, 0, parts.width * sizeof *out);
    for (int64_t tap = step->window - 1; tap >= 0; tap--, node = nodes_of(pass, step) + node->parent) {
        const float *x = input_of(pass, step, node), *weights = taps + tap * parts.width;
        for (int part = 0; part < 3; part++)
            for (int64_t i = 0, n = parts.sizes[part], at = parts.places[part]; i < n; i += LANES, at += LANES)
                store(out + at, fused(load_at(x + channels[part], i, n, FLOAT32), load(weights + at), load(out + at)));
        if (node->parent < 0) break;
    }
    for (int64_t i = 0; i < parts.width; i += LANES) store(out + i, load(out + i) / (1.0f + exp_of(-load(out + i))));
    for (int part = 0; part < 2; part++) {
        float *x = out + parts.places[part];
        const float factor = 1 / sqrtf((dot(x, x, step->width) + 1e-6f) * (part == 0 ? step->width : 1));
        for (int64_t i = 0; i < step->width; i += LANES) store(x + i, load(x + i) * factor);
    }
}

/* One node, on one strip of a state whose rows are `stride` floats apart. `to` is NULL for a leaf. */
OUTLINE void advance(float *out, float *to, const float *from, int64_t stride, int64_t keys, const float *q,
                     const float *k, const float *v, Gates gates, const char *ahead) {
    floats by_key[WAYS][STRIP_VECTORS] = {0}, by_query[WAYS][STRIP_VECTORS] = {0}, u[STRIP_VECTORS];
    ROLLED for (int64_t i = 0; i < keys; i += WAYS) UNROLLED for (int way = 0; way < WAYS; way++) {
        prefetch(ahead + (i + way) * stride * sizeof(float), STATE_STRIP * sizeof(float) / LINE, 2);
        UNROLLED for (int c = 0; c < STRIP_VECTORS; c++) {
            const floats state = load(from + (i + way) * stride + c * LANES);
            by_key[way][c] = fused(spread(k[i + way]), state, by_key[way][c]);
            by_query[way][c] = fused(spread(q[i + way]), state, by_query[way][c]);
        }
    }
    UNROLLED for (int c = 0; c < STRIP_VECTORS; c++) {
        UNROLLED for (int way = 1; way < WAYS; way++) by_key[0][c] += by_key[way][c], by_query[0][c] += by_query[way][c];
        u[c] = (load(v + c * LANES) - by_key[0][c] * gates.decay) * gates.beta;
        store(out + c * LANES, by_query[0][c] * gates.decay + u[c] * gates.overlap);
    }
    if (!to) return;
    for (int64_t i = 0; i < keys; i++) {
        const floats key = spread(k[i]);
        UNROLLED for (int c = 0; c < STRIP_VECTORS; c++)
            store(to + i * stride + c * LANES, fused(key, u[c], load(from + i * stride + c * LANES) * gates.decay));
    }
}

static void scan_head(const Worker *w, const Step *step, const Node *first, const Node *end, int64_t head) {
    const Pass *pass = w->pass;
    const Parts parts = parts_of(step);
    const Matrix states = matrix(pass, step->more[STATES]), kernels = matrix(pass, step->weight);
    const int64_t size = state_bytes(pass, step), keys = step->width, values = step->value_width;
    const int64_t key_head = head / (step->count / step->key_heads), all_keys = step->key_heads * keys;
    const int64_t channels[] = {key_head * keys, all_keys + key_head * keys, 2 * all_keys + head * values};
    const int64_t gates_at = 2 * all_keys + step->count * values + head; /* its b; its a follows all heads' b */
    const float rate = expf(value_at(matrix(pass, step->more[LOG_RATES]), head));
    const float bias = value_at(matrix(pass, step->more[TIME_BIASES]), head);
    float *taps = (float *)w->scratch, *vectors = taps + step->window * parts.width;
    char *own = states.data + (first->sequence * step->count + head) * size;
    char *spare = (char *)(vectors + SCANNED * parts.width);

    memset(taps, 0, step->window * parts.width * sizeof *taps);
    WITH_FLOAT_FORMAT(kernels.format, for (int part = 0; part < 3; part++) for (int64_t i = 0; i < parts.sizes[part]; i++)
        for (int64_t tap = 0; tap < step->window; tap++) taps[tap * parts.width + parts.places[part] + i] =
            value_at((Matrix){row_of(kernels, channels[part] + i), 0, F}, tap);)

    while (first < end && first->source < 0) first++;
    for (; first < end; first += least(SCANNED, end - first)) {
        const int64_t count = least(SCANNED, end - first);
        Gates gates[SCANNED];
        for (int64_t i = 0; i < count; i++) {
            float *x = vectors + i * parts.width;
            convolve(x, pass, step, first + i, taps, channels);
            const float *b = input_of(pass, step, first + i) + gates_at, a = b[step->count] + bias;
            const float log_decay = -rate * (a > 20 ? a : log1pf(expf(a)));
            /* A decay that tiny changes nothing, but would make slow subnormal numbers. */
            gates[i] = (Gates){log_decay < -40 ? 0 : expf(log_decay), 1 / (1 + expf(-*b)), dot(x, x + parts.places[1], keys)};
        }
        for (int64_t column = 0; column < values; column += STATE_STRIP)
            for (int64_t i = 0; i < count; i++) {
                const Node *node = first + i;
                const float *x = vectors + i * parts.width;
                float *from = (float *)(node->source ? spare + (node->source - 1) * size : own) + column, out[STATE_STRIP];
                float *to = (float *)(node->target > 0 ? spare + (node->target - 1) * size : own) + column;
                /* The next head's state follows this one's. */
                advance(out, node->target < 0 ? NULL : to, from, states.stride / sizeof(float), keys, x,
                        x + parts.places[1], x + parts.places[2] + column, gates[i],
                        i == 0 ? own + size + column * sizeof(float) : (char *)from);
                if (node->row < 0) continue;
                float *result = (float *)row_of(matrix(pass, step->out), node->row) + head * values + column;
                memcpy(result, out, least(STATE_STRIP, values - column) * sizeof *out);
            }
    }
}

INLINE const Node *next_sequence(const Node *node) {
    for (const int64_t sequence = node->sequence; node->sequence == sequence;) node++;
    return node;
}

static void delta_rule(Worker *w, const Step *step) {
    const Node *nodes = nodes_of(w->pass, step);
    int64_t sequences = 0;
    for (const Node *node = nodes; node->sequence >= 0; node = next_sequence(node)) sequences++;
    for (int64_t job; (job = next_job(w, sequences * step->count)) >= 0;) {
        const Node *first = nodes;
        for (int64_t i = 0; i < job / step->count; i++) first = next_sequence(first);
        scan_head(w, step, first, next_sequence(first), job % step->count);
    }
}

static void add_to_journal(const Pass *pass, const Step *step, int64_t token) {
    const int64_t place = pass->rows[token].journal;
    if (place < 0) return;
    memcpy(row_of(matrix(pass, step->out), place), row_of(matrix(pass, step->x), token), step->width * sizeof(float));
}
