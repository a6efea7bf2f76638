/* Scatter-gather between a plan's pieces and a socket, with no buffer in between. */
#include <errno.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/uio.h>

#include "wire.h"

/* A batch must still be in the CPU's cache when it is summed, right after the kernel's copy. */
#ifndef BATCH_BYTES
#define BATCH_BYTES (256 * 1024)
#endif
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

static void pass_over(Cursor *cursor, size_t size, Flow *flow, bool summed) {
    while (size) {
        size_t run = cursor_run(cursor, size);
        if (summed) {
            uint32_t state = crc32c->sum(flow_state(flow, cursor), cursor_address(cursor), run);
            flow_advance(flow, cursor, run, state);
        } else {
            cursor_skip(cursor, run);
        }
        size -= run;
    }
}

static int wait_for(const Wire *wire, short event) {
    struct pollfd wanted = {.fd = wire->socket, .events = event};
    int ready = poll(&wanted, 1, wire->stall_ms);
    if (ready == 0) return ETIMEDOUT;
    return ready > 0 || errno == EINTR ? 0 : errno;
}

static int move(const Wire *wire, Cursor *cursor, Flow *flow, bool summed, bool sending) {
    struct iovec batch[BATCH_PIECES];
    while (!cursor_done(cursor)) {
        if (flow_stopped(flow)) return ECANCELED;
        struct msghdr message = {.msg_iov = batch, .msg_iovlen = next_batch(*cursor, batch)};
        ssize_t moved = sending ? sendmsg(wire->socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL)
                                : recvmsg(wire->socket, &message, MSG_DONTWAIT);
        int error = 0;
        if (moved > 0) pass_over(cursor, (size_t)moved, flow, summed);
        else if (moved == 0) error = ECONNRESET;
        else if (errno == EAGAIN) error = wait_for(wire, sending ? POLLOUT : POLLIN);
        else if (errno != EINTR) error = errno;
        if (error) return error;
    }
    return 0;
}

int socket_send(const Wire *wire, Cursor *cursor, Flow *flow, bool summed) {
    return move(wire, cursor, flow, summed, true);
}

int socket_receive(const Wire *wire, Cursor *cursor, Flow *flow, bool summed) {
    return move(wire, cursor, flow, summed, false);
}
