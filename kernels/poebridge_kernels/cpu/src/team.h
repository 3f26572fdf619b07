/* One thread's view of a pass, and how the threads share a step's jobs. */
#pragma once

enum {
    LINE = 64,
    NEIGHBOURS = 4,
    SPINS = 2048,          /* at a barrier, before a thread starts to offer its core to others */
    IDLE_FETCH = 1 << 17,  /* the most bytes that it fetches meanwhile */
};

/* What a pass's threads share. */
typedef struct {
    _Alignas(LINE) _Atomic int64_t arrivals; /* at all barriers so far */
    _Alignas(LINE) _Atomic int64_t taken[];  /* [threads, steps in whole lines]: how many of its jobs are taken */
} Team;

INLINE int64_t counters(const Pass *pass) { return pieces(pass->step_count, LINE / 8) * (LINE / 8); }

typedef struct {
    const Pass *pass;
    char *prepared; /* the input of the next matmuls, in the form that their kernel takes */
    char *pairs;    /* the experts' outputs */
    char *scratch;  /* this thread's own, for one step */
    struct Routes *routes;
    Team *team;
    int64_t thread, threads, barriers;
    int64_t step, helped; /* the step in hand, and the threads whose jobs in it are all taken */
    int64_t next, end;    /* the jobs that this thread holds */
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

INLINE float value_at(Matrix m, int64_t i) {
    if (m.format == FLOAT32) return ((const float *)m.data)[i];
    if (m.format == BFLOAT16) return float_of((uint32_t)((const uint16_t *)m.data)[i] << 16);
    const uint16_t lanes[LANES] = {((const uint16_t *)m.data)[i]};
    return widen_float16((const char *)lanes)[0];
}

INLINE int64_t first_job(const Worker *w, int64_t thread, int64_t jobs) { return jobs * thread / w->threads; }

/* The next job, or -1. A thread works through its own run of them, so that it reads memory in order. Then it
 * helps a few neighbours, whose cores may be slower. Taking jobs stalls a core until its stores are done, so it takes
 * half of those that are left at once, but at most an eighth of a run. */
INLINE int64_t next_job(Worker *w, int64_t jobs) {
    for (; w->next >= w->end; w->helped += w->next >= w->end) {
        if (w->helped == least(w->threads, NEIGHBOURS)) return -1;
        const int64_t owner = (w->thread + w->helped) % w->threads;
        const int64_t first = first_job(w, owner, jobs), all = first_job(w, owner + 1, jobs) - first;
        _Atomic int64_t *taken = w->team->taken + owner * counters(w->pass) + w->step;
        const int64_t left = all - atomic_load_explicit(taken, memory_order_relaxed);
        if (left <= 0) continue;
        const int64_t wanted = least(pieces(left, 2), pieces(all, 8) + 1);
        w->next = first + atomic_fetch_add_explicit(taken, wanted, memory_order_relaxed);
        w->end = least(w->next + wanted, first + all);
    }
    return w->next++;
}

/* The jobs of one matmul, among all those of its step. */
typedef struct {
    int64_t first, end, all;
} Jobs;

/* The next of these, counted from their first; or -1 if the thread's next job is none of them. */
INLINE int64_t next_of(Worker *w, Jobs jobs) {
    const int64_t job = next_job(w, jobs.all);
    if (job >= jobs.first && job < jobs.end) return job - jobs.first;
    w->next -= job >= 0;
    return -1;
}

/* A barrier. While it waits, the thread fetches up to `size` bytes that it will soon read. OpenMP's barrier can do no
 * such work, and makes a system call each time. */
static void wait_for_all(Worker *w, const char *ahead, int64_t size) {
    const int64_t all = ++w->barriers * w->threads;
    atomic_fetch_add_explicit(&w->team->arrivals, 1, memory_order_release);
    for (int64_t at = 0, spins = 0; atomic_load_explicit(&w->team->arrivals, memory_order_acquire) < all;) {
        if (at < least(size, IDLE_FETCH))
            UNROLLED for (int i = 0; i < 4; i++, at += LINE) __builtin_prefetch(ahead + at);
        else if (spins++ < SPINS) relax();
        else sched_yield();
    }
}
