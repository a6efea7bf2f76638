/* Scatter-gather between a plan's pieces and a socket, with no buffer in between. */
#include <errno.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/uio.h>

#include "wire.h"

/* A batch must stay in the CPU's cache between our sum and the kernel's copy. */
#define BATCH_BYTES (256 * 1024)
#define BATCH_PIECES 256

static size_t next_batch(Cursor cursor, struct iovec *batch) {
    size_t count = 0, room = BATCH_BYTES;
    for (; room && count < BATCH_PIECES && !cursor_done(&cursor); count++) {
        batch[count] = (struct iovec){cursor_address(&cursor), cursor_run(&cursor, room)};
        room -= batch[count].iov_len;
        cursor_skip(&cursor, batch[count].iov_len);
    }
    return count;
}

/* Moves the cursor on by size bytes or to its end, summing them into the flow if there is one. */
static size_t pass_over(Cursor *cursor, size_t size, Flow *flow) {
    size_t done = 0;
    while (done < size && !cursor_done(cursor)) {
        size_t run = cursor_run(cursor, size - done);
        if (flow) {
            uint32_t state = crc32c->sum(flow_state(flow, cursor), cursor_input(cursor, run));
            flow_advance(flow, cursor, run, state);
        } else {
            cursor_skip(cursor, run);
        }
        done += run;
    }
    return done;
}

/* Moves at least one byte at the cursor, and says how many. */
static int move_some(const Wire *wire, Cursor cursor, const Flow *flow, short event, size_t *size) {
    struct iovec batch[BATCH_PIECES];
    struct msghdr message = {.msg_iov = batch, .msg_iovlen = next_batch(cursor, batch)};
    struct pollfd wanted = {.fd = wire->socket, .events = event};
    for (int64_t start_ns = now_ns(); !flow_stopped(flow);) {
        ssize_t moved = event == POLLOUT ? sendmsg(wanted.fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL)
                                         : recvmsg(wanted.fd, &message, MSG_DONTWAIT);
        *size = (size_t)moved;
        if (moved >= 0) return moved ? 0 : ECONNRESET;
        if (errno != EAGAIN && errno != EINTR) return errno;
        /* Spin by poll, which does not take the socket's lock from the packets coming in. */
        int ready = 0;
        while (!ready && now_ns() - start_ns < SPIN_NS) ready = poll(&wanted, 1, 0);
        if (!ready && !poll(&wanted, 1, wire->stall_ms)) return ETIMEDOUT;
    }
    return ECANCELED;
}

int socket_send(const Wire *wire, Cursor *cursor, Flow *flow, bool summed) {
    /* The sum goes first: it reads main memory faster than the kernel's copy does. */
    Cursor ahead = *cursor;
    for (size_t lead = 0, size; !cursor_done(cursor); lead -= pass_over(cursor, size, NULL)) {
        lead += pass_over(&ahead, BATCH_BYTES - lead, summed ? flow : NULL);
        int error = move_some(wire, *cursor, flow, POLLOUT, &size);
        if (error) return error;
    }
    return 0;
}

int socket_receive(const Wire *wire, Cursor *cursor, Flow *flow, bool summed) {
    for (size_t size; !cursor_done(cursor); pass_over(cursor, size, summed ? flow : NULL)) {
        int error = move_some(wire, *cursor, flow, POLLIN, &size);
        if (error) return error;
    }
    return 0;
}
