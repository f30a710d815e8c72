// rowgrad._cuda and rowgrad._hip are empty. Each links one back end's library, so importing it
// loads that. Python calls only the function that has the file's name.
#include <Python.h>

namespace {

PyObject* empty_module(const char* name) {
  static PyModuleDef definition{
      PyModuleDef_HEAD_INIT, name, nullptr, 0, nullptr, nullptr, nullptr, nullptr, nullptr};
  return PyModuleDef_Init(&definition);
}

}  // namespace

PyMODINIT_FUNC PyInit__cuda() { return empty_module("_cuda"); }
PyMODINIT_FUNC PyInit__hip() { return empty_module("_hip"); }
