/* One thread's view of a pass, and how the threads share a step's jobs. */
#pragma once

enum { LINE = 64, NEIGHBOURS = 4 };

/* How many of one thread's jobs are taken. Steps alternate between the two, so the idle one can be reset. */
typedef struct {
    _Alignas(LINE) _Atomic int64_t taken[2];
} Counter;

typedef struct {
    const Pass *pass;
    char *prepared; /* the input of the next matmuls, in the form that their kernel takes */
    char *scratch;  /* this thread's own, for attention and for AMX */
    Counter *counters;
    int thread, threads, turn, helped;
} Worker;

typedef struct {
    char *data; /* NULL for none */
    int64_t stride;
    Format format;
} Matrix;

INLINE Matrix matrix(const Pass *pass, Operand operand) {
    if (operand.tensor < 0) return (Matrix){0};
    const Tensor tensor = pass->tensors[operand.tensor];
    return (Matrix){tensor.data + operand.offset, tensor.stride, (Format)tensor.format};
}

INLINE void *row_of(Matrix m, int64_t row) { return m.data + row * m.stride; }

INLINE int64_t first_job(const Worker *w, int thread, int64_t jobs) { return jobs * thread / w->threads; }

/* The next job, or -1. A thread works through its own run of them, so that it reads memory in order. Then it
 * helps a few neighbours, whose cores may be slower. */
INLINE int64_t next_job(Worker *w, int64_t jobs) {
    for (; w->helped < least(w->threads, NEIGHBOURS); w->helped++) {
        const int owner = (w->thread + w->helped) % w->threads;
        const int64_t taken = atomic_fetch_add_explicit(&w->counters[owner].taken[w->turn], 1, memory_order_relaxed);
        const int64_t job = first_job(w, owner, jobs) + taken;
        if (job < first_job(w, owner + 1, jobs)) return job;
    }
    return -1;
}

static void wait_for_all(Worker *w) {
    w->turn ^= 1, w->helped = 0;
    atomic_store_explicit(&w->counters[w->thread].taken[w->turn], 0, memory_order_relaxed);
#pragma omp barrier
}
