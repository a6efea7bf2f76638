/* The Python face of the data path. A whole plan moves in one call, without the GIL. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <errno.h>
#include <poll.h>
#include <sched.h>
#include <string.h>

#include "wire.h"

/* Closes a segment on the stream. It fills a cache line, which keeps the ring aligned. */
typedef struct {
    char mark[8];
    uint32_t pieces, checksum;
    char unused[48];
} Seal;

static const char SEAL_MARK[8] = "KVF-HELD";
static const char LENT_MARK[8] = "KVF-LENT"; /* The seal follows when `taken` has been sent. */

/* Lending saves a copy, but costs a round trip, and as much for a part of a page as for all. */
#define MIN_LENT_BYTES (1 << 20)
#define PAGE_BYTES 4096
#define MIN_LENT_BYTES_PER_PAGE (PAGE_BYTES * 7 / 8)
#define MAX_TAKEN_BYTES 256
#define WALK_STEP_BYTES (1 << 20) /* how often a walk looks at the stop flag */

typedef int (*Move)(const Wire *, Cursor *, Flow *, bool);

typedef struct {
    Py_buffer ring, spans, blocks, flow, head;
    Py_buffer taken; /* the receiver's answer to lent pieces; empty if none may be lent */
    int seal, copy;
    unsigned long long packed; /* the address of a buffer that has the pieces side by side */
    Wire wire;
    Cursor cursor;
} Call;

static int move_framing(Move move, const Call *call, void *bytes, size_t size) {
    const Span span = {(int64_t)(uintptr_t)bytes, 0, (int64_t)size, 1, 0, 0};
    const int64_t one_block[] = {2, 3, 0};
    Cursor cursor = cursor_over(&span, size > 0, one_block);
    return move(&call->wire, &cursor, call->flow.buf, false);
}

static bool is_worth_lending(Cursor cursor) {
    int64_t size = 0, pages = 0;
    for (const Span *span = cursor.span; span < cursor.end; span++) {
        int64_t count = (cursor.blocks[span->group + 1] - cursor.blocks[span->group]) * span->runs;
        int64_t reach = span->address % PAGE_BYTES + span->run_bytes; /* as in the first block */
        pages += count * ((reach + PAGE_BYTES - 1) / PAGE_BYTES);
        size += count * span->run_bytes;
    }
    return size >= MIN_LENT_BYTES && size >= pages * MIN_LENT_BYTES_PER_PAGE;
}

/* Returns when the receiver has said that it has every byte, so that none is still to be read. */
static int lend(Call *call) {
    Seal lent = {0};
    memcpy(lent.mark, LENT_MARK, sizeof LENT_MARK);
    char answer[MAX_TAKEN_BYTES];
    size_t size = (size_t)call->taken.len;
    int error = socket_lend(&call->wire, &call->cursor, call->flow.buf);
    if (!error) error = move_framing(socket_send, call, &lent, sizeof lent);
    if (!error) error = move_framing(socket_receive, call, answer, size);
    if (!error && memcmp(answer, call->taken.buf, size)) error = EPROTO;
    if (error) socket_abort(&call->wire);
    return error;
}

static int run_send(Call *call, Seal *seal) {
    Move move = call->wire.ring ? ring_send : socket_send;
    Flow *flow = call->flow.buf;
    bool lends = call->taken.len && call->seal && !flow->warm && is_worth_lending(call->cursor);
    int error = move_framing(socket_send, call, call->head.buf, (size_t)call->head.len);
    if (!error) error = lends ? lend(call) : move(&call->wire, &call->cursor, flow, true);
    if (error || !call->seal) return error;
    /* Every move first looks at the stop flag. So the seal leaves only if the offer was still held
     * after the last byte had been read. */
    memcpy(seal->mark, SEAL_MARK, sizeof SEAL_MARK);
    seal->pieces = flow->pieces;
    seal->checksum = flow->checksum;
    return move_framing(move, call, seal, sizeof *seal);
}

static int run_receive(Call *call, Seal *seal) {
    Move move = call->wire.ring ? ring_receive : socket_receive;
    int error = move(&call->wire, &call->cursor, call->flow.buf, true);
    if (error || !call->seal) return error;
    error = move_framing(move, call, seal, sizeof *seal);
    if (!error && call->taken.len && !memcmp(seal->mark, LENT_MARK, sizeof LENT_MARK)) {
        error = move_framing(socket_send, call, call->taken.buf, (size_t)call->taken.len);
        if (!error) error = move_framing(move, call, seal, sizeof *seal);
    }
    return error ? error : memcmp(seal->mark, SEAL_MARK, sizeof SEAL_MARK) ? EPROTO : 0;
}

enum { COPY_NONE, COPY_GATHER, COPY_SCATTER }; /* Mirrors transport/checksums/__init__.py. */

static int run_walk(Call *call, Seal *Py_UNUSED(seal)) {
    Flow *flow = call->flow.buf;
    Cursor *cursor = &call->cursor;
    uint8_t *packed = (uint8_t *)(uintptr_t)call->packed;
    while (!cursor_done(cursor) && !flow_stopped(flow)) {
        if (call->copy == COPY_SCATTER)
            packed += flow_scatter(flow, cursor, packed, WALK_STEP_BYTES, crc32c->stream);
        else if (call->copy == COPY_GATHER)
            packed += flow_gather(flow, cursor, packed, WALK_STEP_BYTES, crc32c->copy);
        else
            flow_sum(flow, cursor, WALK_STEP_BYTES);
    }
    crc32c_flush();
    return cursor_done(cursor) ? 0 : ECANCELED;
}

static const char *prepare(Call *call) {
    Py_ssize_t capacity = call->ring.len - RING_HEADER_BYTES;
    if (call->ring.len && (capacity <= 0 || capacity > 1 << 30 || capacity & (capacity - 1)))
        return "a ring is a header and a power of two of bytes";
    if (call->flow.len != sizeof(Flow) || call->spans.len % sizeof(Span))
        return "a flow or a plan has the wrong size";
    if (call->taken.len > (call->ring.len ? 0 : MAX_TAKEN_BYTES))
        return "only a socket lends, and its answer is one short frame";
    const Span *spans = call->spans.buf;
    size_t count = (size_t)call->spans.len / sizeof(Span);
    const int64_t *blocks = call->blocks.buf, size = call->blocks.len / (Py_ssize_t)sizeof *blocks;
    for (const Span *span = spans; span < spans + count; span++)
        if (span->run_bytes < 1 || span->runs < 1 || span->group < 0 || span->group >= size - 1 ||
            blocks[span->group] < 0 || blocks[span->group + 1] < 0 ||
            blocks[span->group + 1] > size)
            return "a span is empty, or reaches past the plan's blocks";
    call->wire.ring = call->ring.len ? call->ring.buf : NULL;
    call->wire.ring_bytes = (size_t)call->ring.len;
    call->cursor = cursor_over(spans, count, blocks);
    return NULL;
}

static PyObject *run(Call *call, int (*body)(Call *, Seal *)) {
    Seal seal = {0};
    int error = 0;
    const char *mistake = prepare(call);
    if (!mistake) {
        Py_BEGIN_ALLOW_THREADS
        error = body(call, &seal);
        Py_END_ALLOW_THREADS
    }
    Py_buffer *buffers[] = {&call->ring, &call->spans, &call->blocks,
                            &call->flow, &call->head,  &call->taken};
    for (size_t i = 0; i < sizeof buffers / sizeof *buffers; i++) PyBuffer_Release(buffers[i]);
    if (mistake) return PyErr_Format(PyExc_ValueError, "%s", mistake);
    if (error) return errno = error, PyErr_SetFromErrno(PyExc_OSError);
    return Py_BuildValue("II", seal.pieces, seal.checksum);
}

static PyObject *run_on_wire(PyObject *args, int (*body)(Call *, Seal *)) {
    Call call = {0};
    if (!PyArg_ParseTuple(args, "iw*y*y*w*ip|y*y*", &call.wire.socket, &call.ring, &call.spans,
                          &call.blocks, &call.flow, &call.wire.stall_ms, &call.seal, &call.taken,
                          &call.head))
        return NULL;
    return run(&call, body);
}

static PyObject *py_walk(PyObject *Py_UNUSED(module), PyObject *args) {
    Call call = {0};
    if (!PyArg_ParseTuple(args, "y*y*w*iK", &call.spans, &call.blocks, &call.flow, &call.copy,
                          &call.packed))
        return NULL;
    return run(&call, run_walk);
}

static PyObject *py_send(PyObject *Py_UNUSED(module), PyObject *args) {
    return run_on_wire(args, run_send);
}

static PyObject *py_receive(PyObject *Py_UNUSED(module), PyObject *args) {
    return run_on_wire(args, run_receive);
}

static PyObject *py_expect(PyObject *Py_UNUSED(module), PyObject *args) {
    struct pollfd wanted = {.events = POLLIN};
    if (!PyArg_ParseTuple(args, "i", &wanted.fd)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    /* It yields, because the thread that is to answer may have been woken on this very CPU. */
    for (int64_t end_ns = now_ns() + 2 * SPIN_NS; !poll(&wanted, 1, 0) && now_ns() < end_ns;)
        sched_yield();
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static const Crc32c *kernel_named(const char *name) {
    for (const Crc32c *kernel = crc32c_kernels; kernel->name; kernel++)
        if (kernel->usable() && !strcmp(kernel->name, name)) return kernel;
    return NULL;
}

static PyObject *py_crc32c(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *name;
    unsigned int value;
    int stream = 0;
    Py_buffer source, target = {0};
    if (!PyArg_ParseTuple(args, "sy*I|w*p", &name, &source, &value, &target, &stream)) return NULL;
    const Crc32c *kernel = kernel_named(name);
    bool valid = kernel && (!target.obj || target.len == source.len);
    const Input input = {source.buf, (size_t)source.len, source.buf};
    if (valid && target.obj)
        value = ~(stream ? kernel->stream : kernel->copy)(~value, input, target.buf);
    else if (valid)
        value = ~kernel->sum(~value, input);
    crc32c_flush();
    PyBuffer_Release(&source);
    PyBuffer_Release(&target);
    if (!valid) return PyErr_Format(PyExc_ValueError, "no such kernel, or sizes that differ");
    return PyLong_FromUnsignedLong(value);
}

static PyObject *py_kernels(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    PyObject *names = PyList_New(0);
    for (const Crc32c *kernel = crc32c_kernels; names && kernel->name; kernel++) {
        if (!kernel->usable()) continue;
        PyObject *name = PyUnicode_FromString(kernel->name);
        if (!name || PyList_Append(names, name)) Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

static PyMethodDef methods[] = {
    {"send", py_send, METH_VARARGS, "Send a head, a plan's pieces and a seal."},
    {"receive", py_receive, METH_VARARGS, "Receive a plan's pieces, and return the seal."},
    {"walk", py_walk, METH_VARARGS, "Sum a plan's pieces, and copy them to or from a buffer."},
    {"expect", py_expect, METH_VARARGS, "Stay awake for a moment, until a socket is readable."},
    {"crc32c", py_crc32c, METH_VARARGS, "Run one kernel, copying if given a target."},
    {"kernels", py_kernels, METH_NOARGS, "The kernels that this CPU runs, the one in use first."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "kvferry.transport._native", .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
    crc32c_init();
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddIntMacro(module, RING_HEADER_BYTES)) Py_CLEAR(module);
    return module;
}
