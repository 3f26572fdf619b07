/* Attention over a cache of [sequences, key heads, positions, head size], whose heads are padded to whole spans.
 *
 * A job is a few queries of one key head. They read the positions that they all see together. Each reads alone what
 * its sliding window holds before those, and the rest of its own path after them. Scores are laid out, and values are
 * summed, in the order of the path. So a token gets the same result in a tree as it would at the end of a text.
 */
#pragma once

enum {
    QUERIES = 2 * FLOAT_TOKENS, /* in a job */
    RUN_LENGTH = 32,            /* that all of a job's queries read before any goes on */
};

/* One head of a row's sequence, by position. A sliding cache begins at the row's origin.
 * A pooled cache has one slot for all sequences. */
INLINE Matrix head_of(const Pass *pass, const Step *step, Operand plane, const Row *row, int64_t head) {
    Matrix cache = matrix(pass, plane);
    const int64_t start = step->pooled ? row->pool_start : row->sequence * step->key_heads * step->capacity;
    cache.data = row_of(cache, start + head * step->capacity - step->slides * row->origin);
    return cache;
}

/* Where a column of a job's first query lies. Heads are cut into blocks, as a float matmul's input is. */
INLINE int64_t query_column(int64_t column) { return column / BLOCK * QUERIES * BLOCK + column % BLOCK; }

static void store_row(const Pass *pass, const Step *step, int64_t token) {
    const Row *row = pass->rows + token;
    const float *x = row_of(matrix(pass, step->x), token);
    for (int64_t head = 0, n = step->width; head < step->key_heads; head++, x += n) {
        const Matrix cache = head_of(pass, step, step->out, row, head);
        uint16_t *out = row_of(cache, row->cache_pos);
        if (cache.format == FLOAT32) memcpy(out, x, n * sizeof *x);
        else if (cache.format == BFLOAT16) for (int64_t i = 0; i < n; i++) out[i] = to_bfloat16(x[i]);
        else for (int64_t i = 0; i < n; i++) out[i] = to_float16(x[i]);
    }
}

/* Adds n values, times weights [queries, n], to the queries' sums, which are in `load_half`'s order. */
INLINE void value_tiles(float *sums, Matrix weights, Matrix values, int64_t n, int64_t width, int queries,
                        Format format) {
    const int64_t span_bytes = SPAN * bytes_of(format);
    const char *ahead = row_of(values, RUN_LENGTH);
    for (int64_t column = 0; column < width; column += SPAN, values.data += span_bytes) {
        floats tile[FLOAT_TOKENS][2];
        UNROLLED for (int q = 0; q < queries; q++) UNROLLED for (int half = 0; half < 2; half++)
            tile[q][half] = load(sums + q * BLOCK + query_column(column) + half * LANES);
        ROLLED for (int64_t i = 0; i < n; i++, ahead += span_bytes) {
            prefetch(ahead, pieces(span_bytes, LINE), GUESSED.cache);
            const char *span = row_of(values, i);
            const floats first = load_half(span, 0, format), second = load_half(span, 1, format);
            UNROLLED for (int q = 0; q < queries; q++) {
                const floats weight = spread(((float *)row_of(weights, q))[i]);
                tile[q][0] = fused(weight, first, tile[q][0]), tile[q][1] = fused(weight, second, tile[q][1]);
            }
        }
        UNROLLED for (int q = 0; q < queries; q++) UNROLLED for (int half = 0; half < 2; half++)
            store(sums + q * BLOCK + query_column(column) + half * LANES, tile[q][half]);
    }
}

OUTLINE void add_values(float *sums, Matrix weights, Matrix values, int64_t n, int64_t width, int queries) {
    WITH_FLOAT_FORMAT(values.format,
                      WITH_COUNT(queries, FLOAT_TOKENS, value_tiles(sums, weights, values, n, width, T, F)))
}

/* The state of one job, whose queries belong to one sequence and have one `Row.start`. */
typedef struct {
    int64_t count, width; /* of the queries; their padded size */
    const Row *rows[QUERIES];
    const int64_t *links;
    float *vectors; /* [blocks, QUERIES, BLOCK]: the queries, and later the sums of values */
    Matrix scores;  /* [count, positions from `Row.start` on] */
    int64_t *path;  /* room for one path's cache positions */
    int64_t starts[QUERIES], ends[QUERIES]; /* the rows' own, narrowed by the layer's window and causality */
    int64_t seen[QUERIES];                  /* how many positions each sees, from its start on */
} Queries;

/* Queries `first` to `end` read n entries from `cache_pos` on. Their scores begin at column `place`. */
INLINE void read_run(const Queries *q, int64_t first, int64_t end, Matrix cache, int64_t cache_pos, int64_t n,
                     int64_t place, int are_keys) {
    const int64_t tiles = pieces(end - first, FLOAT_TOKENS), units = RUN_LENGTH / UNIT_ROWS;
    cache.data = row_of(cache, cache_pos);
    Product keys = {.weight = cache, .outputs = n, .width = q->width, .height = UNIT_ROWS / STREAMS,
                    .run = pieces(n, UNIT_ROWS), .all_tokens = QUERIES, .fetching = GUESSED};
    for (int64_t done = 0; done < n; done += RUN_LENGTH) {
        const int64_t length = least(RUN_LENGTH, n - done);
        if (are_keys) aim(&keys, done / UNIT_ROWS, units, tiles, RUN_LENGTH / STREAMS * cache.stride);
        for (int64_t tile = 0, from = first, to; tile < tiles; tile++, from = to) {
            to = tile + 1 == tiles ? end : (first + end) / 2;
            Matrix scores = q->scores, values = cache;
            scores.data = (char *)((float *)row_of(scores, from) + place + (are_keys ? 0 : done));
            keys.x = (char *)(q->vectors + from * BLOCK), keys.out = scores, values.data = row_of(cache, done);
            if (are_keys) multiply_floats(&keys, to - from);
            else add_values(q->vectors + from * BLOCK, scores, values, length, q->width, to - from);
        }
    }
}

/* The first query of the next row. The heads of one row go together. */
INLINE int64_t next_row(const Queries *q, int64_t first) {
    int64_t end = first + 1;
    while (end < q->count && q->rows[end] == q->rows[first]) end++;
    return end;
}

/* Every query reads all that it sees, in order: keys for its scores, or values for its sums. */
INLINE void read_all(Queries *q, Matrix cache, int are_keys) {
    const int64_t start = q->rows[0]->start;
    int64_t from = start, to = INT64_MAX; /* what they all see */
    for (int64_t i = 0; i < q->count; i++) from = most(from, q->starts[i]), to = least(to, q->ends[i]);
    to = most(from, to);
    for (int64_t first = 0, end; from > start && first < q->count; first = end) {
        const int64_t own = q->starts[first];
        end = next_row(q, first);
        read_run(q, first, end, cache, own, least(from, q->ends[first]) - own, own - start, are_keys);
    }
    read_run(q, 0, q->count, cache, from, to - from, from - start, are_keys);

    for (int64_t first = 0, end; first < q->count; first = end) {
        const Row *row = q->rows[first];
        end = next_row(q, first);
        read_run(q, first, end, cache, to, q->ends[first] - to, to - start, are_keys);
        const int64_t path_start = most(q->starts[first], q->ends[first]); /* a position, not a cache position */
        int64_t left = 0, place = path_start - start;
        for (int64_t at = row->cache_pos; at >= row->end && row->position - left >= path_start; at = q->links[at])
            q->path[left++] = at;
        for (int64_t n; left > 0; left -= n, place += n) {
            const int64_t cache_pos = q->path[left - 1];
            for (n = 1; n < left && q->path[left - 1 - n] == cache_pos + n;) n++;
            read_run(q, first, end, cache, cache_pos, n, place, are_keys);
        }
        for (int64_t i = first; i < end; i++) q->seen[i] = start + place - q->starts[i];
    }
}

/* A bound on the cache positions that a row sees, in whole cache lines of scores, with room for a last vector. */
static int64_t most_seen(const Pass *pass) {
    int64_t seen = 0;
    for (const Row *row = pass->rows; row < pass->rows + pass->row_count; row++)
        seen = most(seen, most(row->end, row->position + 1) - row->start);
    return (pieces(seen + LANES, 16) | 1) * 16; /* an odd number, so that rows of scores fall into other cache sets */
}

static int64_t attention_bytes(int64_t width, int64_t seen) {
    return QUERIES * (pieces(width, BLOCK) * BLOCK + seen) * sizeof(float) + seen * sizeof(int64_t);
}

static void attend(Worker *w, const Step *step) {
    const Pass *pass = w->pass;
    const Matrix x = matrix(pass, step->x), out = matrix(pass, step->out);
    const int64_t size = step->width, group = step->count / step->key_heads, room = most_seen(pass);
    const int64_t all = pass->row_count * group; /* queries of one key head */
    const int64_t blocks = least(all, most(pieces(all, QUERIES), pieces(2 * w->threads, step->key_heads)));
    const float scale = step->scale ? step->scale : 1 / sqrtf(size);
    Queries q = {.width = pieces(size, SPAN) * SPAN, .vectors = (float *)w->scratch};
    q.scores = (Matrix){(char *)(q.vectors + pieces(size, BLOCK) * QUERIES * BLOCK), room * sizeof(float), FLOAT32};
    q.path = row_of(q.scores, QUERIES);

    for (int64_t job; (job = next_job(w, step->key_heads * blocks)) >= 0;) {
        const int64_t head = job / blocks, end = all * (job % blocks + 1) / blocks;
        for (int64_t first = all * (job % blocks) / blocks; first < end; first += q.count) {
            const Row *leader = pass->rows + first / group;
            const Matrix keys = head_of(pass, step, step->y, leader, head);
            float *results[QUERIES], totals[QUERIES];
            for (q.count = 0; first + q.count < end; q.count++) {
                const int64_t token = (first + q.count) / group;
                const int64_t column = (head * group + (first + q.count) % group) * size;
                const Row *row = q.rows[q.count] = pass->rows + token;
                if (row->sequence != leader->sequence || row->start != leader->start) break;
                q.starts[q.count] = step->window ? most(row->start, row->position + 1 - step->window) : row->start;
                q.ends[q.count] = step->causal ? least(row->end, row->cache_pos + 1) : row->end;
                const float *query = (float *)row_of(x, token) + column;
                for (int64_t i = 0; i < size; i += BLOCK)
                    arrange(q.vectors + q.count * BLOCK + query_column(i), query + i, least(BLOCK, size - i), keys.format);
                results[q.count] = (float *)row_of(out, token) + column;
            }
            q.links = row_of(matrix(pass, step->links), leader->sequence);

            read_all(&q, keys, 1);
            for (int64_t i = 0; i < q.count; i++) {
                float *scores = (float *)row_of(q.scores, i) + q.starts[i] - leader->start;
                totals[i] = sum_exp(scores, q.seen[i], highest(scores, q.seen[i]), scale, scores);
                for (int64_t j = 0; j < q.width; j += BLOCK)
                    memset(q.vectors + i * BLOCK + query_column(j), 0, least(BLOCK, q.width - j) * sizeof(float));
            }
            read_all(&q, head_of(pass, step, step->weight, leader, head), 0);
            for (int64_t i = 0; i < q.count; i++) {
                const float factor = 1 / totals[i];
                for (int64_t block = 0; block < size; block += BLOCK) {
                    const float *sums = q.vectors + i * BLOCK + query_column(block);
                    for (uint64_t j = 0; j < (uint64_t)least(BLOCK, size - block); j++) {
                        const uint64_t split = j / SPAN * SPAN + j % 2 * LANES + j % SPAN / 2;
                        results[i][block + j] = sums[keys.format == BFLOAT16 ? split : j] * factor;
                    }
                }
            }
        }
    }
}
