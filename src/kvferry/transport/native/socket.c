/* Scatter-gather between a plan's pieces and a socket. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <unistd.h>

#include "wire.h"

/* A batch must stay in the CPU's cache between our sum and the kernel's copy. */
#define BATCH_BYTES (256 * 1024)
#define BATCH_PIECES 256
/* The kernel fills shorter runs than this much more slowly than it fills one warm buffer. */
#define LONG_RUN_BYTES (32 * 1024)

typedef struct {
    struct iovec runs[BATCH_PIECES];
    size_t count, size;
} Batch;

static void next_batch(Cursor cursor, Batch *batch) {
    batch->count = batch->size = 0;
    while (batch->size < BATCH_BYTES && batch->count < BATCH_PIECES && !cursor_done(&cursor)) {
        size_t run = cursor_run(&cursor, BATCH_BYTES - batch->size);
        batch->runs[batch->count++] = (struct iovec){cursor_address(&cursor), run};
        batch->size += run;
        cursor_skip(&cursor, run);
    }
}

/* Moves the cursor on by size bytes or to its end, summing them into the flow if there is one. */
static size_t pass_over(Cursor *cursor, size_t size, Flow *flow) {
    if (flow) return flow_sum(flow, cursor, size);
    size_t done = 0;
    for (size_t run; done < size && !cursor_done(cursor); done += run)
        cursor_skip(cursor, run = cursor_run(cursor, size - done));
    return done;
}

/* After a call on the socket has failed: returns 0 once it is worth trying again. */
static int wait_for(const Wire *wire, short event, int64_t start_ns) {
    if (errno != EAGAIN && errno != EINTR) return errno;
    /* Spin by poll, which does not take the socket's lock from the packets coming in. */
    struct pollfd wanted = {.fd = wire->socket, .events = event};
    int ready = 0;
    while (!ready && now_ns() - start_ns < SPIN_NS) ready = poll(&wanted, 1, 0);
    return ready || poll(&wanted, 1, wire->stall_ms) ? 0 : ETIMEDOUT;
}

/* Moves at least one byte of the batch, and says how many. */
static int move_some(const Wire *wire, Batch *batch, const Flow *flow, short event, size_t *size) {
    struct msghdr message = {.msg_iov = batch->runs, .msg_iovlen = batch->count};
    for (int64_t start_ns = now_ns(); !flow_stopped(flow);) {
        ssize_t moved = event == POLLOUT
                            ? sendmsg(wire->socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL)
                            : recvmsg(wire->socket, &message, MSG_DONTWAIT);
        *size = (size_t)moved;
        if (moved >= 0) return moved ? 0 : ECONNRESET;
        int error = wait_for(wire, event, start_ns);
        if (error) return error;
    }
    return ECANCELED;
}

/* Like move_some, but the socket gets references to the pages, through the empty pipe. */
static int lend_some(const Wire *wire, const int pipe[2], Batch *batch, const Flow *flow,
                     size_t *size) {
    ssize_t left = vmsplice(pipe[1], batch->runs, batch->count, SPLICE_F_NONBLOCK);
    /* Some sandboxes forbid the call, and some memory has no pages to lend. */
    if (left <= 0) return move_some(wire, batch, flow, POLLOUT, size);
    *size = (size_t)left;
    for (int64_t start_ns = now_ns(); left;) {
        if (flow_stopped(flow)) return ECANCELED;
        ssize_t moved = splice(pipe[0], NULL, wire->socket, NULL, (size_t)left, 0);
        int error = moved > 0 ? 0 : moved ? wait_for(wire, POLLOUT, start_ns) : ECONNRESET;
        if (error) return error;
        if (moved > 0) left -= moved;
    }
    return 0;
}

static int send_all(const Wire *wire, const int *pipe, Cursor *cursor, Flow *flow, bool summed) {
    /* The sum goes first: it reads main memory faster than the kernel's copy does. */
    Cursor ahead = *cursor;
    Batch batch;
    for (size_t lead = 0, size; !cursor_done(cursor); lead -= pass_over(cursor, size, NULL)) {
        lead += pass_over(&ahead, BATCH_BYTES - lead, summed ? flow : NULL);
        next_batch(*cursor, &batch);
        int error = pipe ? lend_some(wire, pipe, &batch, flow, &size)
                         : move_some(wire, &batch, flow, POLLOUT, &size);
        if (error) return error;
    }
    return 0;
}

int socket_send(const Wire *wire, Cursor *cursor, Flow *flow, bool summed) {
    return send_all(wire, NULL, cursor, flow, summed);
}

int socket_lend(const Wire *wire, Cursor *cursor, Flow *flow) {
    int pipe[2], flags = fcntl(wire->socket, F_GETFL);
    if (flags < 0 || pipe2(pipe, O_CLOEXEC)) return socket_send(wire, cursor, flow, true);
    fcntl(pipe[1], F_SETPIPE_SZ, 2 * BATCH_BYTES); /* A smaller one only takes more calls. */

    /* splice has neither MSG_DONTWAIT nor MSG_NOSIGNAL. */
    sigset_t broken_pipe, usual;
    sigemptyset(&broken_pipe);
    sigaddset(&broken_pipe, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &broken_pipe, &usual);
    fcntl(wire->socket, F_SETFL, flags | O_NONBLOCK);
    int error = send_all(wire, pipe, cursor, flow, true);
    fcntl(wire->socket, F_SETFL, flags);
    sigtimedwait(&broken_pipe, NULL, &(struct timespec){0});
    pthread_sigmask(SIG_SETMASK, &usual, NULL);

    close(pipe[0]);
    close(pipe[1]);
    return error;
}

void socket_abort(const Wire *wire) {
    const struct sockaddr nobody = {.sa_family = AF_UNSPEC};
    connect(wire->socket, &nobody, sizeof nobody);
}

int socket_receive(const Wire *wire, Cursor *cursor, Flow *flow, bool summed) {
    uint8_t *buffer = NULL;
    Batch batch;
    int error = 0;
    for (size_t size; !error && !cursor_done(cursor);) {
        next_batch(*cursor, &batch);
        bool buffered = summed && !flow->warm && batch.size < batch.count * LONG_RUN_BYTES &&
                        (buffer || (buffer = malloc(BATCH_BYTES)));
        if (buffered) batch.runs[0] = (struct iovec){buffer, batch.size}, batch.count = 1;
        if ((error = move_some(wire, &batch, flow, POLLIN, &size))) break;
        if (buffered) flow_scatter(flow, cursor, buffer, size, crc32c->stream);
        else pass_over(cursor, size, summed ? flow : NULL);
    }
    crc32c_flush();
    free(buffer);
    return error;
}
