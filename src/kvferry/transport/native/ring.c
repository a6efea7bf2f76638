/* A byte stream through a small shared ring: one writer, one reader, each summing as it copies.
 *
 * Between cores that share a cache the ring stays in it, so main memory is read once and written
 * once. Between others, taking its lines back from the reader can be several times slower than
 * writing past the caches. Threads move, so the writer keeps timing both ways.
 *
 * An end that must wait spins for a moment and then sleeps on a futex; the socket tells it if the
 * peer died. */
#define _GNU_SOURCE
#include <errno.h>
#include <linux/futex.h>
#include <poll.h>
#include <sched.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "wire.h"

#define STEP_BYTES (64 * 1024) /* how often an end tells the other of its progress */
#define TRIAL_EVERY 16 /* steps, of which the writer makes one the slower way */
#define NAP_NS 10000000 /* how soon a sleeper notices a stop or a dead peer */

/* One for each end, in a cache line of its own. Positions count bytes and wrap at 2^32. */
typedef struct {
    _Alignas(128) uint32_t position;
    int32_t cpu;      /* where this end ran last */
    uint32_t watched; /* the other end sleeps until position changes */
} Mark;

/* The writer's own record, after the two marks. Index 1 is for writing past the caches. */
typedef struct {
    uint32_t steps;
    uint32_t step_ns[2]; /* a moving average */
} Timing;

static bool should_stream(const Timing *timing) {
    bool is_faster = timing->step_ns[1] < timing->step_ns[0];
    return timing->steps % TRIAL_EVERY == TRIAL_EVERY - 1 ? !is_faster : is_faster;
}

static void record_step(Timing *timing, bool streamed, int64_t took_ns) {
    int64_t usual_ns = timing->step_ns[streamed] ? timing->step_ns[streamed] : took_ns;
    if (took_ns > 2 * usual_ns) took_ns = 2 * usual_ns; /* The thread may have been preempted. */
    timing->step_ns[streamed] = (uint32_t)((3 * usual_ns + took_ns) / 4);
    timing->steps++;
}

static uint32_t position_of(const Mark *mark) {
    return __atomic_load_n(&mark->position, __ATOMIC_SEQ_CST);
}

static void publish(Mark *mark, uint32_t position) {
    __atomic_store_n(&mark->cpu, sched_getcpu(), __ATOMIC_RELAXED);
    __atomic_store_n(&mark->position, position, __ATOMIC_SEQ_CST);
    if (__atomic_load_n(&mark->watched, __ATOMIC_SEQ_CST) &&
        __atomic_exchange_n(&mark->watched, 0, __ATOMIC_SEQ_CST))
        syscall(SYS_futex, &mark->position, FUTEX_WAKE, 1, NULL, NULL, 0);
}

static bool hung_up(const Wire *wire) {
    struct pollfd wanted = {.fd = wire->socket, .events = POLLRDHUP};
    return poll(&wanted, 1, 0) > 0;
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static int wait_for_change(const Wire *wire, Mark *mark, uint32_t seen, const Flow *flow) {
    const struct timespec nap = {.tv_nsec = NAP_NS};
    /* Spinning on the CPU that the other end needs would only hold it up. */
    bool spin = __atomic_load_n(&mark->cpu, __ATOMIC_RELAXED) != sched_getcpu();
    int64_t start_ns = now_ns();
    while (position_of(mark) == seen) {
        int64_t waited_ns = now_ns() - start_ns;
        if (spin && waited_ns < SPIN_NS) {
            relax();
            continue;
        }
        if (flow_stopped(flow)) return ECANCELED;
        if (hung_up(wire)) return position_of(mark) == seen ? ECONNRESET : 0;
        if (waited_ns > wire->stall_ms * 1000000LL) return ETIMEDOUT;
        __atomic_store_n(&mark->watched, 1, __ATOMIC_SEQ_CST);
        syscall(SYS_futex, &mark->position, FUTEX_WAIT, seen, &nap, NULL, 0);
    }
    return 0;
}

/* Each of these moves up to size bytes between the plan and one stretch of the ring, and returns
 * how many. */
static size_t write_step(const Wire *wire, uint8_t *stretch, size_t size, Cursor *cursor,
                         Flow *flow) {
    Timing *timing = (Timing *)((Mark *)wire->ring + 2);
    bool streams = should_stream(timing);
    int64_t start_ns = now_ns();
    size_t done = flow_gather(flow, cursor, stretch, size, streams ? crc32c->stream : crc32c->copy);
    crc32c_flush();
    if (done >= STEP_BYTES / 2)
        record_step(timing, streams, (now_ns() - start_ns) * STEP_BYTES / (int64_t)done);
    return done;
}

static size_t read_step(const uint8_t *stretch, size_t size, Cursor *cursor, Flow *flow) {
    return flow_scatter(flow, cursor, stretch, size, flow->warm ? crc32c->copy : crc32c->stream);
}

static size_t framing_step(uint8_t *stretch, size_t size, Cursor *cursor, bool sending) {
    uint8_t *bytes = cursor_address(cursor);
    size = cursor_run(cursor, size);
    memcpy(sending ? stretch : bytes, sending ? bytes : stretch, size);
    cursor_skip(cursor, size);
    return size;
}

static size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

static int move(const Wire *wire, Cursor *cursor, Flow *flow, bool summed, bool sending) {
    Mark *written = (Mark *)wire->ring, *read = written + 1;
    Mark *mine = sending ? written : read, *theirs = sending ? read : written;
    size_t capacity = wire->ring_bytes - RING_HEADER_BYTES;
    uint32_t position = position_of(mine);
    while (!cursor_done(cursor)) {
        if (flow_stopped(flow)) return ECANCELED;
        uint32_t seen = position_of(theirs), filled = sending ? position - seen : seen - position;
        if (filled > capacity) return EPROTO;
        size_t available = sending ? capacity - filled : filled, offset = position % capacity;
        if (!available) {
            int error = wait_for_change(wire, theirs, seen, flow);
            if (error) return error;
            continue;
        }
        size_t size = smaller(smaller(available, STEP_BYTES), capacity - offset);
        uint8_t *stretch = wire->ring + RING_HEADER_BYTES + offset;
        position += (uint32_t)(!summed   ? framing_step(stretch, size, cursor, sending)
                               : sending ? write_step(wire, stretch, size, cursor, flow)
                                         : read_step(stretch, size, cursor, flow));
        publish(mine, position);
    }
    return 0;
}

int ring_send(const Wire *wire, Cursor *cursor, Flow *flow, bool summed) {
    return move(wire, cursor, flow, summed, true);
}

int ring_receive(const Wire *wire, Cursor *cursor, Flow *flow, bool summed) {
    int error = move(wire, cursor, flow, summed, false);
    crc32c_flush();
    return error;
}
