/* What msgspec does not check of the values that it leaves raw. Nothing is copied. */
#include "module.h"

typedef const unsigned char *Place;

/* Just past the quote that closes the string whose content starts at `start`. */
static Place skip_string(Place start, Place end) {
    for (Place at = start; (at = memchr(at, '"', (size_t)(end - at))); at++) {
        Place escapes = at;
        while (escapes > start && escapes[-1] == '\\') escapes--;
        if ((at - escapes) % 2 == 0) return at + 1;
    }
    return end;
}

PyObject *py_json_depth(PyObject *Py_UNUSED(module), PyObject *text) {
    Py_buffer view;
    if (PyObject_GetBuffer(text, &view, PyBUF_SIMPLE)) return NULL;
    Py_ssize_t depth = 0, deepest = 0;
    for (Place at = view.buf, end = at + view.len; at < end;) {
        const unsigned char mark = *at++;
        if (mark == '"') at = skip_string(at, end);
        else if (mark == ']' || mark == '}') depth--;
        else if ((mark == '[' || mark == '{') && ++depth > deepest) deepest = depth;
    }
    PyBuffer_Release(&view);
    return PyLong_FromSsize_t(deepest);
}

/* The bytes of the character at `at`, or 0 if it is malformed. See table 3-7 of Unicode. */
static int character_size(Place at, Place end) {
    const unsigned char first = *at;
    if (first < 0x80) return 1;
    const int size = first < 0xE0 ? 2 : first < 0xF0 ? 3 : 4;
    if (first < 0xC2 || first > 0xF4 || end - at < size) return 0;
    const unsigned char lowest = first == 0xE0 ? 0xA0 : first == 0xF0 ? 0x90 : 0x80;
    const unsigned char highest = first == 0xED ? 0x9F : first == 0xF4 ? 0x8F : 0xBF;
    if (at[1] < lowest || at[1] > highest) return 0;
    for (int index = 2; index < size; index++)
        if ((at[index] & 0xC0) != 0x80) return 0;
    return size;
}

static bool is_ascii_word(Place at) {
    uint64_t word;
    memcpy(&word, at, sizeof word);
    return !(word & 0x8080808080808080u);
}

PyObject *py_is_utf8(PyObject *Py_UNUSED(module), PyObject *text) {
    Py_buffer view;
    if (PyObject_GetBuffer(text, &view, PyBUF_SIMPLE)) return NULL;
    int size = 1;
    for (Place at = view.buf, end = at + view.len; at < end && size; at += size)
        size = end - at >= 8 && is_ascii_word(at) ? 8 : character_size(at, end);
    PyBuffer_Release(&view);
    return PyBool_FromLong(size);
}
