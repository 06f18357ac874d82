/* The extension module, and the slow steps: opening a device and loading a binary onto it. */
#include "launcher.h"

#include <dlfcn.h>
#include <string.h>

static PyObject *resource_error;

static void free_capsule(PyObject *capsule) {
  free(PyCapsule_GetPointer(capsule, PyCapsule_GetName(capsule)));
}

static PyObject *boxed(const void *value, size_t size, const char *name) {
  void *copy = malloc(size);
  if (!copy) return PyErr_NoMemory();
  PyObject *capsule = PyCapsule_New(memcpy(copy, value, size), name, free_capsule);
  if (!capsule) free(copy);
  return capsule;
}

/* `name` is that of a built-in driver, or the path of a vendor's library. */
static const kk_driver *find_driver(const char *name) {
  static const struct { const char *name; const kk_driver *driver; } built_in[] = {
      {"cpu", &kk_cpu_driver}, {"cuda", &kk_cuda_driver}, {"hip", &kk_hip_driver}};
  for (size_t i = 0; i < sizeof built_in / sizeof *built_in; i++)
    if (!strcmp(name, built_in[i].name)) return built_in[i].driver;
  void *library = dlopen(name, RTLD_NOW | RTLD_LOCAL);
  const kk_driver *driver = library ? dlsym(library, "kernelkiln_driver_v1") : NULL;
  if (!driver) PyErr_Format(PyExc_RuntimeError, "cannot open the driver: %s", dlerror());
  return driver;
}

static PyObject *open_device(PyObject *module, PyObject *arguments) {
  const char *name;
  int index, version = 0, failed;
  char archs[KK_ARCHS_SIZE], error[KK_ERROR_SIZE];
  if (!PyArg_ParseTuple(arguments, "yi", &name, &index)) return NULL;
  kk_device device = {find_driver(name), NULL};
  if (!device.driver) return NULL;
  Py_BEGIN_ALLOW_THREADS;
  failed = device.driver->open(index, &device.handle, archs, &version, error);
  Py_END_ALLOW_THREADS;
  if (failed) return PyErr_Format(PyExc_RuntimeError, "%s", error);
  return Py_BuildValue("Nsi", boxed(&device, sizeof device, "kk_device"), archs, version);
}

static PyObject *load_binary(PyObject *module, PyObject *arguments) {
  PyObject *capsule, *image;
  const char *path, *symbol;
  kk_kernel kernel = {0};
  kk_config *config = &kernel.config;
  if (!PyArg_ParseTuple(arguments, "OySs(llllll)", &capsule, &path, &image, &symbol,
                        &config->threads, &config->shared, &config->cluster, &config->scratch,
                        &config->cooperative, &config->dependent))
    return NULL;
  const kk_device *device = PyCapsule_GetPointer(capsule, "kk_device");
  if (!device) return NULL;
  const char *bytes = PyBytes_AsString(image);
  size_t size = PyBytes_Size(image);
  char error[KK_ERROR_SIZE];
  int failed;
  Py_BEGIN_ALLOW_THREADS;
  failed = device->driver->load(device->handle, path, bytes, size, symbol, &kernel, error);
  Py_END_ALLOW_THREADS;
  PyObject *kind = failed == KK_TOO_LARGE ? resource_error : PyExc_RuntimeError;
  if (failed) return PyErr_Format(kind, "cannot load %s: %s", symbol, error);
  return boxed(&kernel, sizeof kernel, "kk_kernel");
}

static PyObject *describe(PyObject *module, PyObject *object) {
  kk_argument tensor = {0};
  kk_refusal refusal = {NULL, 0, 0};
  int failed = kk_read_tensor(object, 1, &tensor, &refusal);
  Py_XDECREF(tensor.capsule);
  if (refusal.reason && !strcmp(refusal.reason, "no_data"))
    return PyErr_Format(PyExc_ValueError, "a meta, fake or sparse tensor has no plain memory");
  if (failed) return refusal.reason ? Py_NewRef(Py_None) : NULL;
  return Py_BuildValue("iiiLKO", tensor.dtype, tensor.device_type, tensor.device_index,
                       (long long)tensor.elements, (unsigned long long)tensor.cell,
                       tensor.contiguous ? Py_True : Py_False);
}

static PyObject *set_adapter(PyObject *module, PyObject *adapt) {
  Py_XDECREF(kk_adapt);
  kk_adapt = Py_NewRef(adapt);
  return Py_NewRef(Py_None);
}

static PyMethodDef functions[] = {{"open_device", open_device, METH_VARARGS, NULL},
                                  {"load_binary", load_binary, METH_VARARGS, NULL},
                                  {"describe", describe, METH_O, NULL},
                                  {"set_adapter", set_adapter, METH_O, NULL},
                                  {NULL, NULL, 0, NULL}};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_launcher", .m_size = -1,
                                 .m_methods = functions};

__attribute__((visibility("default"))) PyObject *PyInit__launcher(void) {
  PyObject *module = PyModule_Create(&definition);
  PyObject *type = module ? PyType_FromSpec(&kk_kernel_spec) : NULL;
  if (type) resource_error = PyErr_NewException("_launcher.ResourceError", PyExc_RuntimeError, NULL);
  if (!type || PyModule_AddObjectRef(module, "Launcher", type) ||
      PyModule_AddObjectRef(module, "ResourceError", resource_error))
    Py_CLEAR(module);
  Py_XDECREF(type);
  return module;
}
