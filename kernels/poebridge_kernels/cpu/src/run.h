/* Running a pass. The including file has defined the primitives, and RUN as this function's name. */

#include "numbers.h"
#include "team.h"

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

INLINE int works_by_row(const Step *step) { return step->op != MATMUL && step->op != ATTEND; }

static void run_on_row(const Worker *w, const Step *step, int64_t row) {
    switch (step->op) {
    case EMBED: embed(w->pass, step, row); break;
    case COPY: copy(w->pass, step, row); break;
    case BIAS: add_bias(w->pass, step, row); break;
    case NORM: norm(w->pass, step, row); break;
    case ROTATE: rotate(w->pass, step, row); break;
    case STORE: store_row(w->pass, step, row); break;
    case SWIGLU:
    case GEGLU: swiglu(w->pass, step, row); break;
    case PREPARE: prepare(w, step, row); break;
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
    while (step < end && step->op != MATMUL) step++;
    if (step == end) {
        wait_for_all(w, NULL, 0);
        return;
    }
    Product p = product_of(w->pass, step);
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
        } else {
            while (step < end && works_by_row(step)) step++;
            const int64_t last = first_job(&w, w.thread + 1, w.pass->row_count);
            for (int64_t row = first_job(&w, w.thread, w.pass->row_count); row < last; row++)
                for (const Step *each = first; each < step; each++) run_on_row(&w, each, row);
        }
        if (step < end && (first->op != MATMUL || step->op != MATMUL)) wait_before(&w, step, end);
    }
}

int RUN(const Pass *pass) {
    int64_t widest = 0, attends = 0, by_row = 1, scratch = 0;
    for (const Step *step = pass->steps; step < pass->steps + pass->step_count; step++) {
        widest = most(widest, step->op == PREPARE ? step->width : 0);
        attends |= step->op == ATTEND, by_row &= works_by_row(step);
#ifdef HAS_AMX
        if (step->op == MATMUL) scratch = most(scratch, amx_scratch_bytes(pass->row_count, step->width));
#endif
    }
    /* One thread or all: for any team in between, libgomp would end the others, and then start them again. */
    const int threads = by_row && pass->row_count == 1 ? 1 : pass->threads;
    const int64_t team = sizeof(Team) + threads * counters(pass) * sizeof(int64_t);
    const int64_t prepared = prepared_bytes(pass->row_count, widest);
    if (attends) scratch = most(scratch, attention_bytes(pass));
    char *memory = aligned_alloc(LINE, team + prepared + threads * scratch);
    if (!memory) return 1;
    memset(memory, 0, team);
#pragma omp parallel num_threads(threads)
    {
        const int thread = omp_get_thread_num();
        work((Worker){.pass = pass, .prepared = memory + team, .scratch = memory + team + prepared + thread * scratch,
                      .team = (Team *)memory, .thread = thread, .threads = omp_get_num_threads()});
    }
    free(memory);
    return 0;
}
