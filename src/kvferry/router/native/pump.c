/* Relays streams that the event loop has lent, with one recv and one send for each token.
 *
 * It decides nothing. At whatever is not a token, or when a client lags, it stops that stream and
 * sends a notice. The event loop may also reclaim a stream at any time.
 */
#include "module.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stddef.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

#define READ_BYTES (64 << 10) /* Of one loan. */
#define MIN_READ_BYTES (4 << 10)
#define MAX_WRITES 512
#define SIZE_LINE_BYTES 8
#define MAX_READY 64

typedef struct {
    pthread_mutex_t lock; /* The pump holds it while it works on the stream. */
    int epoll, engine, client;
    bool is_stopped;
    double until_s;
    size_t relayed_bytes, read_bytes, writes;
    Bytes unsent;    /* The rest of a chunk that the client's socket had no room for. */
    PyObject *marks; /* It keeps those of `rules` alive. */
    Rules rules;
    double written_s[MAX_WRITES];
    char read[READ_BYTES];
} Stream;

/* By the engine's descriptor, so that a late event finds no stream, or one with nothing to read. */
static Stream **streams;
static int stream_slots;
static pthread_mutex_t streams_lock = PTHREAD_MUTEX_INITIALIZER;

static double now_s(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

/* Makes an HTTP chunk of content that has room before and after it. */
static Bytes frame(Bytes content) {
    char *start = content.start - 2, *end = content.start + content.size;
    memcpy(start, "\r\n", 2);
    memcpy(end, "\r\n", 2);
    for (size_t left = content.size; left; left /= 16) *--start = "0123456789abcdef"[left % 16];
    return (Bytes){start, (size_t)(end + 2 - start)};
}

static bool send_all(Stream *stream, Bytes chunk) {
    const ssize_t sent = send(stream->client, chunk.start, chunk.size, MSG_DONTWAIT | MSG_NOSIGNAL);
    stream->written_s[stream->writes++] = now_s();
    if (sent == (ssize_t)chunk.size) return true;
    const size_t done = sent < 0 ? 0 : (size_t)sent, left = chunk.size - done;
    char *copy = malloc(left);
    if (copy) stream->unsent = (Bytes){memcpy(copy, chunk.start + done, left), left};
    else shutdown(stream->client, SHUT_RDWR); /* A stream with a hole must not go on. */
    return false;
}

/* False if the stream needs the event loop. */
static bool relay(Stream *stream) {
    char entry_room[READ_BYTES], event_room[SIZE_LINE_BYTES + READ_BYTES + 2];
    Bytes entries = {entry_room, 0}, events = {event_room + SIZE_LINE_BYTES, 0};
    char *start = stream->read + stream->read_bytes;
    const ssize_t size = recv(stream->engine, start, READ_BYTES - stream->read_bytes, MSG_DONTWAIT);
    if (size <= 0) return size < 0 && (errno == EAGAIN || errno == EINTR);
    stream->read_bytes += (size_t)size;
    if (!sift(&stream->rules, (Bytes){start, (size_t)size}, &entries, &events)) return false;
    stream->relayed_bytes = stream->read_bytes;
    if (events.size && !send_all(stream, frame(events))) return false;
    if (events.size && stream->written_s[stream->writes - 1] > stream->until_s) return false;
    return stream->writes < MAX_WRITES && READ_BYTES - stream->read_bytes >= MIN_READ_BYTES;
}

static void stop(Stream *stream) {
    if (!stream->is_stopped) epoll_ctl(stream->epoll, EPOLL_CTL_DEL, stream->engine, NULL);
    stream->is_stopped = true;
}

static void on_readable(int epoll, int engine, int notices) {
    pthread_mutex_lock(&streams_lock);
    Stream *stream = streams[engine];
    if (stream && stream->epoll != epoll) stream = NULL; /* Another router has the number now. */
    if (stream) pthread_mutex_lock(&stream->lock);
    pthread_mutex_unlock(&streams_lock);
    if (!stream) return;
    const bool stops = !stream->is_stopped && !relay(stream);
    if (stops) stop(stream);
    pthread_mutex_unlock(&stream->lock);
    while (stops && write(notices, &engine, sizeof engine) < 0 && errno == EINTR) continue;
}

/* Returns an errno. */
static int run(int epoll, int notices) {
    struct epoll_event ready[MAX_READY], closing = {.data.fd = notices};
    if (epoll_ctl(epoll, EPOLL_CTL_ADD, notices, &closing)) return errno;
    for (;;) {
        const int count = epoll_wait(epoll, ready, MAX_READY, -1);
        if (count < 0 && errno != EINTR) return errno;
        for (int index = 0; index < count; index++) {
            if (ready[index].data.fd == notices) return 0;
            on_readable(epoll, ready[index].data.fd, notices);
        }
    }
}

PyObject *py_pump(PyObject *Py_UNUSED(module), PyObject *args) {
    int epoll, notices, error;
    if (!PyArg_ParseTuple(args, "ii", &epoll, &notices)) return NULL;
    Py_BEGIN_ALLOW_THREADS error = run(epoll, notices);
    Py_END_ALLOW_THREADS;
    errno = error;
    return error ? PyErr_SetFromErrno(PyExc_OSError) : Py_NewRef(Py_None);
}

/* Only a thread that has the GIL changes the table, so such a thread may read it with no lock. */
static Stream *find(int engine) {
    return engine >= 0 && engine < stream_slots ? streams[engine] : NULL;
}

static bool put(int engine, Stream *stream) {
    pthread_mutex_lock(&streams_lock);
    if (engine >= stream_slots) {
        const int slots = engine + 1024;
        Stream **grown = realloc(streams, (size_t)slots * sizeof *grown);
        if (grown) {
            memset(grown + stream_slots, 0, (size_t)(slots - stream_slots) * sizeof *grown);
            streams = grown, stream_slots = slots;
        }
    }
    const bool fits = engine < stream_slots;
    if (fits) streams[engine] = stream;
    pthread_mutex_unlock(&streams_lock);
    return fits;
}

/* After this the pump cannot reach the stream, and has ended what it was doing to it. */
static void withdraw(Stream *stream) {
    put(stream->engine, NULL);
    pthread_mutex_lock(&stream->lock);
    stop(stream);
    pthread_mutex_unlock(&stream->lock);
}

static void destroy(Stream *stream) {
    if (stream->client >= 0) close(stream->client);
    Py_DECREF(stream->marks);
    free(stream->unsent.start);
    free(stream);
}

PyObject *py_lend(PyObject *Py_UNUSED(module), PyObject *args) {
    int epoll, engine, client, has_journal;
    PyObject *marks;
    double limit_s;
    Rules rules;
    if (!PyArg_ParseTuple(args, "iiiOpd", &epoll, &engine, &client, &marks, &has_journal, &limit_s))
        return NULL;
    if (!read_rules(&rules, marks, has_journal)) return NULL;
    if (engine < 0 || find(engine)) return PyErr_Format(PyExc_ValueError, "cannot lend %d", engine);
    Stream *stream = malloc(sizeof *stream);
    if (!stream) return PyErr_NoMemory();
    memset(stream, 0, offsetof(Stream, written_s)); /* The rest stays untouched until it is used. */
    pthread_mutex_init(&stream->lock, NULL);
    stream->epoll = epoll, stream->engine = engine, stream->until_s = now_s() + limit_s;
    stream->marks = Py_NewRef(marks), stream->rules = rules;
    /* The event loop closes a client that hangs up, and its number may go to another client. */
    stream->client = fcntl(client, F_DUPFD_CLOEXEC, 0);
    struct epoll_event readable = {.events = EPOLLIN, .data.fd = engine};
    /* A late event must not get at the stream while this call may still fail. */
    pthread_mutex_lock(&stream->lock);
    const bool is_lent = stream->client >= 0 && put(engine, stream) &&
                         !epoll_ctl(epoll, EPOLL_CTL_ADD, engine, &readable);
    stream->is_stopped = !is_lent;
    if (!is_lent) PyErr_SetFromErrno(PyExc_OSError);
    pthread_mutex_unlock(&stream->lock);
    if (is_lent) Py_RETURN_NONE;
    withdraw(stream);
    destroy(stream);
    return NULL;
}

PyObject *py_reclaim(PyObject *Py_UNUSED(module), PyObject *args) {
    int engine;
    if (!PyArg_ParseTuple(args, "i", &engine)) return NULL;
    Stream *stream = find(engine);
    if (!stream) return PyErr_Format(PyExc_ValueError, "%d was not lent", engine);
    withdraw(stream);
    const Py_ssize_t relayed = (Py_ssize_t)stream->relayed_bytes;
    PyObject *result = Py_BuildValue(
        "y#y#y#y#", stream->read, relayed,
        (char *)stream->written_s, (Py_ssize_t)(stream->writes * sizeof(double)),
        stream->unsent.start ? stream->unsent.start : "", (Py_ssize_t)stream->unsent.size,
        stream->read + relayed, (Py_ssize_t)stream->read_bytes - relayed);
    destroy(stream);
    return result;
}
