/* A walk over the pieces of a plan, and the checksum that grows along it. */
#ifndef KVFERRY_PLAN_H
#define KVFERRY_PLAN_H

#include "crc32c.h"

/* One piece for each block of a group. Mirrors layout/plan.py. */
typedef struct {
    int64_t address, stride, run_bytes, runs, run_stride, group;
} Span;

typedef struct {
    const Span *span, *end;
    const int64_t *blocks;
    int64_t index;  /* of the current piece, in its span */
    int64_t run;    /* in the current piece */
    int64_t offset; /* in the current run */
} Cursor;

/* What one end keeps of a stream, which may take several calls. Mirrors transport/base.py. */
typedef struct {
    uint32_t stop; /* set by another thread to end the stream */
    uint32_t warm; /* the plan is a staging buffer, which is in the CPU's caches and should stay */
    uint32_t seed;
    uint32_t pieces;
    uint32_t checksum; /* a CRC over the CRCs of the finished pieces */
    uint32_t partial;  /* the CRC of the current piece so far */
} Flow;

static inline bool flow_stopped(const Flow *flow) {
    return __atomic_load_n(&flow->stop, __ATOMIC_SEQ_CST);
}

static inline bool cursor_done(const Cursor *cursor) { return cursor->span == cursor->end; }

static inline void cursor_settle(Cursor *cursor) {
    for (; !cursor_done(cursor); cursor->span++, cursor->index = 0) {
        const int64_t *bounds = cursor->blocks + cursor->span->group;
        if (cursor->index < bounds[1] - bounds[0]) return;
    }
}

static inline Cursor cursor_over(const Span *spans, size_t count, const int64_t *blocks) {
    Cursor cursor = {.span = spans, .end = spans + count, .blocks = blocks};
    cursor_settle(&cursor);
    return cursor;
}

static inline uint8_t *cursor_address(const Cursor *cursor) {
    const Span *span = cursor->span;
    int64_t block = cursor->blocks[cursor->blocks[span->group] + cursor->index];
    int64_t piece = span->address + block * span->stride;
    return (uint8_t *)(uintptr_t)(piece + cursor->run * span->run_stride + cursor->offset);
}

/* The bytes left in the current run, but no more than limit. */
static inline size_t cursor_run(const Cursor *cursor, size_t limit) {
    size_t left = (size_t)(cursor->span->run_bytes - cursor->offset);
    return left < limit ? left : limit;
}

/* Moves on within the current run. True if that finished a piece. */
static inline bool cursor_skip(Cursor *cursor, size_t size) {
    cursor->offset += (int64_t)size;
    if (cursor->offset < cursor->span->run_bytes) return false;
    cursor->offset = 0;
    if (++cursor->run < cursor->span->runs) return false;
    cursor->run = 0;
    cursor->index++;
    cursor_settle(cursor);
    return true;
}

/* The next size bytes of the plan, which lie in the current run, as a kernel's input. */
static inline Input cursor_input(const Cursor *cursor, size_t size) {
    Cursor after = *cursor;
    cursor_skip(&after, size);
    const uint8_t *bytes = cursor_address(cursor);
    return (Input){bytes, size, cursor_done(&after) ? bytes : cursor_address(&after)};
}

/* The CRC state to go on from. Each piece has a seed of its own, so pieces cannot trade places. */
static inline uint32_t flow_state(const Flow *flow, const Cursor *cursor) {
    return cursor->offset || cursor->run ? flow->partial : flow->seed + flow->pieces * 0x9E3779B1u;
}

/* Records the state after size more bytes, and moves the cursor past them. */
static inline void flow_advance(Flow *flow, Cursor *cursor, size_t size, uint32_t state) {
    flow->partial = state;
    if (!cursor_skip(cursor, size)) return;
    const uint8_t *bytes = (const uint8_t *)&state;
    flow->checksum = crc32c->sum(flow->checksum, (Input){bytes, sizeof state, bytes});
    flow->pieces++;
}

/* Sums the next size bytes of the plan, or its rest. Returns how many. */
static inline size_t flow_sum(Flow *flow, Cursor *cursor, size_t size) {
    size_t done = 0;
    for (size_t run; done < size && !cursor_done(cursor); done += run) {
        run = cursor_run(cursor, size - done);
        uint32_t state = crc32c->sum(flow_state(flow, cursor), cursor_input(cursor, run));
        flow_advance(flow, cursor, run, state);
    }
    return done;
}

/* The same, and copies them into a buffer. */
static inline size_t flow_gather(Flow *flow, Cursor *cursor, uint8_t *to, size_t size, Copier by) {
    size_t done = 0;
    for (size_t run; done < size && !cursor_done(cursor); done += run) {
        run = cursor_run(cursor, size - done);
        uint32_t state = by(flow_state(flow, cursor), cursor_input(cursor, run), to + done);
        flow_advance(flow, cursor, run, state);
    }
    return done;
}

/* The same, out of a buffer. */
static inline size_t flow_scatter(Flow *flow, Cursor *cursor, const uint8_t *from, size_t size,
                                  Copier by) {
    size_t done = 0;
    for (size_t run; done < size && !cursor_done(cursor); done += run) {
        run = cursor_run(cursor, size - done);
        const Input input = {from + done, run, from + done + run};
        uint32_t state = by(flow_state(flow, cursor), input, cursor_address(cursor));
        flow_advance(flow, cursor, run, state);
    }
    return done;
}

#endif
