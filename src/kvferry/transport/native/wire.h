/* The two byte streams. Nothing here touches Python, so all of it runs without the GIL. */
#ifndef KVFERRY_WIRE_H
#define KVFERRY_WIRE_H

#include <time.h>

#include "plan.h"

/* Functions return 0 or an errno: ECANCELED when the flow was stopped, ETIMEDOUT when the peer
 * stalled, ECONNRESET when it hung up, EPROTO when it broke the ring. */

typedef struct {
    int socket;
    int stall_ms;
    uint8_t *ring; /* NULL when the socket carries the bytes */
    size_t ring_bytes;
} Wire;

#define RING_HEADER_BYTES 4096

/* Falling asleep and being woken takes longer than most waits inside a transfer. */
#define SPIN_NS 200000

static inline int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

/* With a flow's checksum, or with `summed` false for framing that is no part of the plan. */
int socket_send(const Wire *wire, Cursor *cursor, Flow *flow, bool summed);
/* Sends without a copy, so the kernel may read the pieces until the peer has received them. */
int socket_lend(const Wire *wire, Cursor *cursor, Flow *flow);
/* Resets the connection, which drops what has been lent but not yet sent. */
void socket_abort(const Wire *wire);
int socket_receive(const Wire *wire, Cursor *cursor, Flow *flow, bool summed);
int ring_send(const Wire *wire, Cursor *cursor, Flow *flow, bool summed);
int ring_receive(const Wire *wire, Cursor *cursor, Flow *flow, bool summed);

#endif
