#pragma once
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define MAX_MARKS 16

typedef struct {
    char *start;
    size_t size;
} Bytes;

/* What tells a stream's tokens from all else. The marks point into the caller's bytes objects. */
typedef struct {
    bool has_journal;
    int mark_count;
    Bytes marks[MAX_MARKS];
} Rules;

/* False, with an exception set, unless `marks` is a short tuple of bytes. */
bool read_rules(Rules *rules, PyObject *marks, bool has_journal);

/* Fills `entries` and `events`, each of which has room for all of `chunks`. It needs no GIL. */
bool sift(const Rules *rules, Bytes chunks, Bytes *entries, Bytes *events);

PyObject *py_sift(PyObject *module, PyObject *args);
PyObject *py_pump(PyObject *module, PyObject *args);
PyObject *py_lend(PyObject *module, PyObject *args);
PyObject *py_reclaim(PyObject *module, PyObject *args);
PyObject *py_json_depth(PyObject *module, PyObject *text);
PyObject *py_is_utf8(PyObject *module, PyObject *text);
