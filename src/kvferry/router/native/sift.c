/* Tells whether a read from an engine is only tokens, and takes their events out of its framing. */
#include "module.h"

#define MAX_SIZE_DIGITS 6

static void add(Bytes *bytes, const char *start, const char *end) {
    memcpy(bytes->start + bytes->size, start, (size_t)(end - start));
    bytes->size += (size_t)(end - start);
}

static int hex_digit(char digit) {
    if (digit >= '0' && digit <= '9') return digit - '0';
    if (digit >= 'a' && digit <= 'f') return digit - 'a' + 10;
    return digit >= 'A' && digit <= 'F' ? digit - 'A' + 10 : -1;
}

/* The content of the HTTP chunk at `at`. NULL unless it is whole, and ends where an event does. */
static const char *open_chunk(const char *at, const char *end, Py_ssize_t *size) {
    *size = 0;
    for (int digits = 0; digits < MAX_SIZE_DIGITS && at < end && hex_digit(*at) >= 0; digits++)
        *size = *size * 16 + hex_digit(*at++);
    if (*size < 2 || end - at < *size + 4 || memcmp(at, "\r\n", 2)) return NULL;
    const char *content = at + 2;
    return memcmp(content + *size - 2, "\n\n\r\n", 4) ? NULL : content;
}

/* Of whole lines. False if one of them is a comment, but not a journal's entry. */
static bool part_entries(const char *at, const char *end, Bytes *entries, Bytes *events) {
    while (at < end) {
        const char *next = (const char *)memchr(at, '\n', (size_t)(end - at)) + 1;
        if (*at != ':') add(events, at, next);
        else if (at[1] == '+' && next < end && *next == '\n') add(entries, at, ++next);
        else return false;
        at = next;
    }
    return true;
}

bool sift(const Rules *rules, Bytes chunks, Bytes *entries, Bytes *events) {
    const char *at = chunks.start, *end = at + chunks.size;
    entries->size = events->size = 0;
    for (Py_ssize_t size; at < end; at += size + 2) {
        if (!(at = open_chunk(at, end, &size))) return false;
        if (!rules->has_journal) add(events, at, at + size);
        else if (!part_entries(at, at + size, entries, events)) return false;
    }
    for (const Bytes *mark = rules->marks; mark < rules->marks + rules->mark_count; mark++)
        if (memmem(events->start, events->size, mark->start, mark->size)) return false;
    return true;
}

bool read_rules(Rules *rules, PyObject *marks, bool has_journal) {
    if (!PyTuple_Check(marks) || PyTuple_Size(marks) > MAX_MARKS) {
        PyErr_Format(PyExc_TypeError, "the marks must be a tuple of at most %d", MAX_MARKS);
        return false;
    }
    rules->has_journal = has_journal;
    rules->mark_count = (int)PyTuple_Size(marks);
    for (int index = 0; index < rules->mark_count; index++) {
        Py_ssize_t size;
        Bytes *mark = &rules->marks[index];
        if (PyBytes_AsStringAndSize(PyTuple_GetItem(marks, index), &mark->start, &size))
            return false;
        mark->size = (size_t)size;
    }
    return true;
}

PyObject *py_sift(PyObject *Py_UNUSED(module), PyObject *args) {
    char *data;
    Py_ssize_t size;
    PyObject *marks;
    int has_journal;
    Rules rules;
    if (!PyArg_ParseTuple(args, "y#Op", &data, &size, &marks, &has_journal)) return NULL;
    if (!read_rules(&rules, marks, has_journal)) return NULL;
    char *room = PyMem_Malloc(2 * (size_t)size);
    if (!room) return PyErr_NoMemory();
    Bytes entries = {room, 0}, events = {room + size, 0};
    PyObject *result = sift(&rules, (Bytes){data, (size_t)size}, &entries, &events)
                           ? Py_BuildValue("y#y#", entries.start, (Py_ssize_t)entries.size,
                                           events.start, (Py_ssize_t)events.size)
                           : Py_NewRef(Py_None);
    PyMem_Free(room);
    return result;
}
