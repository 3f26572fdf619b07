/* Running a pass. The including file has defined the primitives, and RUN as this function's name. */

#include "numbers.h"
#include "team.h"

#include "packed.h"
#include "product.h"

#include "float_tiles.h"
#include "int_tiles.h"

#ifdef HAS_AMX
#include "amx.h"
#include "amx_floats.h"
#include "amx_ints.h"
#elif defined HAS_BFLOAT16_DOT
#define HAS_QUADS
#include "quad_tiles.h"

#include "lossless.h"
#endif

#include "attention.h"
#include "matmul.h"
#include "pack.h"
#include "rows.h"

#include "delta_rule.h"
#include "experts.h"

INLINE int works_by_row(const Step *step) { return step->op < MATMUL; }

static void run_on_row(const Worker *w, const Step *step, int64_t row) {
    switch (step->op) {
    case EMBED: embed(w->pass, step, row); break;
    case COPY: copy(w->pass, step, row); break;
    case UNZIP: unzip(w->pass, step, row); break;
    case ADD: add(w->pass, step, row); break;
    case SCALE: rescale(w->pass, step, row); break;
    case CAP: cap(w->pass, step, row); break;
    case BIAS: add_bias(w->pass, step, row); break;
    case NORM: norm(w->pass, step, row); break;
    case ROTATE: rotate(w->pass, step, row); break;
    case STORE: store_row(w->pass, step, row); break;
    case JOT: add_to_journal(w->pass, step, row); break;
    case GATE: gate(w->pass, step, row); break;
    case MIX: mix(w, step, row); break;
    case PREPARE:
        prepare(w->prepared, row, w->pass->row_count, row_of(matrix(w->pass, step->x), row), step->width,
                matrix(w->pass, step->weight).format);
        break;
    case TOP: top(w->pass, step, row); break;
    case PACK:
#ifdef HAS_QUADS
        if (matrix(w->pass, step->out).format == LOSSLESS) pack_lossless(w->pass, step, row);
#endif
        if (is_packed(matrix(w->pass, step->out).format)) pack_panel(w->pass, step, row);
        break;
    }
}

/* Waits for the other threads, before this step. Meanwhile it fetches the start of its share of the next matmul. */
static void wait_before(Worker *w, const Step *step, const Step *end) {
    while (step < end && step->op != MATMUL && step->op < EXPERTS_IN) step++;
    if (step == end || step->op != MATMUL) {
        wait_for_all(w, NULL, 0);
        return;
    }
    Product p = product_of(w, step, w->pass->row_count);
    cut_of(&p);
    const int64_t unit_bytes = p.height * p.weight.stride; /* with several streams, only the first is fetched */
    wait_for_all(w, p.weight.data + first_job(w, w->thread, p.run) * unit_bytes, p.run / w->threads * unit_bytes);
}

/* Steps that work by row run back to back on each row, with no barrier between them. Nor is there one between
 * matmuls, which share an input. */
OUTLINE void work(Worker w) {
    const Step *step = w.pass->steps, *end = step + w.pass->step_count;
    while (step < end) {
        const Step *first = step++;
        w.step = first - w.pass->steps, w.helped = w.next = w.end = 0;
        if (first->op == MATMUL) {
            matmul(&w, first);
        } else if (first->op == ATTEND) {
            attend(&w, first);
        } else if (first->op == DELTA_RULE) {
            delta_rule(&w, first);
        } else if (!works_by_row(first)) {
            experts(&w, first);
        } else {
            while (step < end && works_by_row(step)) step++;
            const int64_t last = first_job(&w, w.thread + 1, w.pass->row_count);
            for (int64_t row = first_job(&w, w.thread, w.pass->row_count); row < last; row++)
                for (const Step *each = first; each < step; each++) run_on_row(&w, each, row);
        }
        if (step < end && (first->op != MATMUL || step->op != MATMUL)) wait_before(&w, step, end);
    }
}

/* The bytes that a pass needs of each of a worker's buffers. All are whole lines. */
typedef struct {
    int64_t prepared, pairs, scratch, routes;
} Needs;

static Needs needs_of(const Pass *pass) {
    Needs needs = {0};
    int64_t head = 0, scans = 0;
    for (const Step *step = pass->steps; step < pass->steps + pass->step_count; step++) {
        const int has_experts = step->op >= EXPERTS_IN;
        const int64_t tokens = has_experts ? pairs_of(pass, step) : pass->row_count;
        if (step->op == PREPARE) needs.prepared = most(needs.prepared, prepared_bytes(tokens, step->width));
        if (step->op == ATTEND) head = most(head, step->width);
        /* All of a pass's delta rules have the same sizes. */
        if (step->op == DELTA_RULE && !scans++) needs.scratch = most(needs.scratch, delta_rule_bytes(pass, step));
        if (has_experts) {
            needs.prepared = most(needs.prepared, prepared_bytes(tokens + least(tokens, step->experts), step->width));
            needs.pairs = most(needs.pairs, tokens * pair_bytes(step));
            needs.routes = most(needs.routes, routes_bytes(pass, step));
        }
#ifdef HAS_AMX
        if (step->op == MATMUL || has_experts) needs.scratch = most(needs.scratch, amx_scratch_bytes(tokens, step->width));
#endif
    }
    if (head) needs.scratch = most(needs.scratch, attention_bytes(head, most_seen(pass)));
    return needs;
}

int RUN(const Pass *pass) {
    int by_row = 1;
    for (int64_t i = 0; i < pass->step_count; i++) by_row &= works_by_row(pass->steps + i);
    /* One thread or all: for any team in between, libgomp would end the others, and then start them again. */
    const int threads = by_row && pass->row_count == 1 ? 1 : pass->threads;
    const Needs needs = needs_of(pass);
    const int64_t team = sizeof(Team) + threads * counters(pass) * sizeof(int64_t);
    const int64_t shared = team + needs.prepared + needs.pairs, own = needs.scratch + needs.routes;
    char *memory = aligned_alloc(LINE, shared + threads * own);
    if (!memory) return 1;
    memset(memory, 0, team);
#pragma omp parallel num_threads(threads)
    {
        const int thread = omp_get_thread_num();
        char *scratch = memory + shared + thread * own;
        work((Worker){.pass = pass, .prepared = memory + team, .pairs = memory + team + needs.prepared, .scratch = scratch,
                      .routes = (Routes *)(scratch + needs.scratch), .team = (Team *)memory, .thread = thread,
                      .threads = omp_get_num_threads()});
    }
    free(memory);
    return 0;
}
