/* The router's loops over bytes. `_native.pyi` says what each function does. */
#include "module.h"

static PyMethodDef methods[] = {
    {"sift", py_sift, METH_VARARGS, NULL},
    {"pump", py_pump, METH_VARARGS, NULL},
    {"lend", py_lend, METH_VARARGS, NULL},
    {"reclaim", py_reclaim, METH_VARARGS, NULL},
    {"json_depth", py_json_depth, METH_O, NULL},
    {"is_utf8", py_is_utf8, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "kvferry.router._native", .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) { return PyModule_Create(&definition); }
