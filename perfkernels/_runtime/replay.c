// The two loops that every repeated call runs: finding its plan, and replaying its steps. See replay.py.

#define PY_SSIZE_T_CLEAN
#include <Python.h>

enum { MOST_ARGUMENTS = 128 };  // the backward of a whole block takes 76
enum { KEY, MATCHER, PLAN };  // the fields of an entry
enum { KIND, SLOT, ACTION };  // those of a step
enum { ALLOCATE, LAUNCH, CALL, FREE };
static PyObject *data_ptr, *numel;

static int is_plain(PyObject *argument, PyObject *plain_types) {
  PyObject *type = (PyObject *)Py_TYPE(argument);
  return type == PyTuple_GET_ITEM(plain_types, 0) || type == PyTuple_GET_ITEM(plain_types, 1);
}

// What equal calls share: each setting, the first tensor's size, and what each of `states` returns. It also
// lists the tensors of the two plain types. Any other tensor is its own key, which no table has.
static PyObject *make_key(PyObject *plain_types, PyObject *states, PyObject *arguments, PyObject **tensors,
                          Py_ssize_t *found) {
  Py_ssize_t count = PyTuple_GET_SIZE(arguments), size = count + 1 + PyTuple_GET_SIZE(states);
  if (!count || count > MOST_ARGUMENTS) return PyErr_Format(PyExc_TypeError, "%zd arguments", count);
  PyObject *key = PyTuple_New(size);
  for (Py_ssize_t i = 0; key && i < size; i++) {
    PyObject *part = i < count ? PyTuple_GET_ITEM(arguments, i) : Py_None;
    if (i > count) {
      part = PyObject_CallNoArgs(PyTuple_GET_ITEM(states, i - count - 1));
    } else if (i == count && *found) {
      part = PyObject_CallMethodNoArgs(tensors[0], numel);
    } else if (is_plain(part, plain_types)) {
      tensors[(*found)++] = part;
      part = Py_NewRef(Py_TYPE(part));
    } else {
      part = PyList_CheckExact(part) ? PyList_AsTuple(part) : Py_NewRef(part);  // a list has no hash
    }
    if (part) PyTuple_SET_ITEM(key, i, part);
    else Py_CLEAR(key);
  }
  return key;
}

// key(plain_types, states, arguments)
static PyObject *key(PyObject *module, PyObject *const *given, Py_ssize_t count) {
  PyObject *tensors[MOST_ARGUMENTS];
  Py_ssize_t found = 0;
  return make_key(given[0], given[1], given[2], tensors, &found);
}

// Whether the arguments have this key, judged by identity alone. If so, it lists their tensors.
static int has_key(PyObject *key, PyObject *plain_types, PyObject *states, PyObject *arguments,
                   PyObject **tensors, Py_ssize_t *found) {
  Py_ssize_t count = PyTuple_GET_SIZE(arguments);
  if (PyTuple_GET_SIZE(key) != count + 1 + PyTuple_GET_SIZE(states)) return 0;
  for (Py_ssize_t i = 0; i < count; i++) {
    PyObject *argument = PyTuple_GET_ITEM(arguments, i), *part = PyTuple_GET_ITEM(key, i);
    if (part != (is_plain(argument, plain_types) ? (PyObject *)Py_TYPE(argument) : argument)) return 0;
    if (part != argument) tensors[(*found)++] = argument;
  }
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(states); i++) {
    PyObject *state = PyObject_CallNoArgs(PyTuple_GET_ITEM(states, i));
    int is_same = state == PyTuple_GET_ITEM(key, count + 1 + i);
    Py_XDECREF(state);
    if (!is_same) return 0;
  }
  return 1;
}

static int matches(PyObject *entry, PyObject **tensors, Py_ssize_t found) {
  PyObject *result = PyObject_Vectorcall(PyTuple_GET_ITEM(entry, MATCHER), tensors, found, NULL);
  Py_XDECREF(result);
  return result == Py_True;
}

// find(plain_types, states, table, latest, arguments). Under each key, `table` has a tuple of entries.
// `latest` is a list that holds the last one found, which is tried first since that needs no key.
static PyObject *find(PyObject *module, PyObject *const *given, Py_ssize_t count) {
  PyObject *tensors[MOST_ARGUMENTS], *latest = given[3], *arguments = given[4];
  Py_ssize_t found = 0;
  PyObject *entry = PyList_GET_SIZE(latest) ? Py_NewRef(PyList_GET_ITEM(latest, 0)) : NULL;
  if (entry && !(has_key(PyTuple_GET_ITEM(entry, KEY), given[0], given[1], arguments, tensors, &found) &&
                 matches(entry, tensors, found)))
    Py_CLEAR(entry);
  if (!entry && !PyErr_Occurred()) {
    found = 0;
    PyObject *key = make_key(given[0], given[1], arguments, tensors, &found);
    PyObject *entries = key ? Py_XNewRef(PyDict_GetItemWithError(given[2], key)) : NULL;
    for (Py_ssize_t i = 0; entries && !entry && !PyErr_Occurred() && i < PyTuple_GET_SIZE(entries); i++)
      if (matches(PyTuple_GET_ITEM(entries, i), tensors, found)) entry = Py_NewRef(PyTuple_GET_ITEM(entries, i));
    if (entry && PyList_GET_SIZE(latest)) PyList_SetItem(latest, 0, Py_NewRef(entry));
    else if (entry) PyList_Append(latest, entry);
    Py_XDECREF(key);
    Py_XDECREF(entries);
  }
  PyObject *plan = Py_NewRef(entry ? PyTuple_GET_ITEM(entry, PLAN) : Py_None);
  Py_XDECREF(entry);
  if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) Py_CLEAR(plan);
  else PyErr_Clear();  // the arguments are unchecked, and their check will name what is wrong
  return plan;
}

static int read_address(PyObject *tensor, uint64_t *address) {
  PyObject *number = PyObject_CallMethodNoArgs(tensor, data_ptr);
  if (number) *address = PyLong_AsSize_t(number);
  Py_XDECREF(number);
  return number != NULL;
}

static int run_step(PyObject *step, PyObject *slots, PyObject *addresses) {
  PyObject *action = PyTuple_GET_ITEM(step, ACTION), *value;
  Py_ssize_t slot = PyLong_AsSsize_t(PyTuple_GET_ITEM(step, SLOT));
  switch (PyLong_AsLong(PyTuple_GET_ITEM(step, KIND))) {
    case ALLOCATE: value = PyObject_CallNoArgs(action); break;
    case LAUNCH: value = PyObject_CallOneArg(action, addresses); break;
    case CALL: value = PyObject_CallOneArg(action, slots); break;
    default: value = Py_NewRef(Py_None);
  }
  if (!value || PyList_SetItem(slots, slot, value)) return 0;
  return value == Py_None || read_address(value, (uint64_t *)PyBytes_AS_STRING(addresses) + slot);
}

// replay(function, direct_stream, positions, own_slots, steps, results, *arguments)
static PyObject *replay(PyObject *module, PyObject *const *given, Py_ssize_t count) {
  PyObject *positions = given[2], *steps = given[4], *const *arguments = given + 6, *results = NULL;
  Py_ssize_t arity = count - 6, size = arity + PyLong_AsSsize_t(given[3]);
  PyObject *packed = PyBytes_FromStringAndSize(NULL, 8 * (size + 1));
  PyObject *slots = packed ? PyList_New(size) : NULL;
  for (Py_ssize_t i = 0; slots && i < size; i++)
    PyList_SET_ITEM(slots, i, Py_NewRef(i < arity ? arguments[i] : Py_None));
  PyObject *stream = slots ? PyObject_CallNoArgs(given[1]) : NULL;
  if (!stream) goto done;

  uint64_t *addresses = (uint64_t *)PyBytes_AS_STRING(packed), address_bits = 0;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(positions); i++) {
    Py_ssize_t slot = PyLong_AsSsize_t(PyTuple_GET_ITEM(positions, i));
    if (!read_address(arguments[slot], addresses + slot)) goto done;
    address_bits |= addresses[slot];
  }
  if (address_bits % 16 || stream == Py_None) {
    results = PyObject_Vectorcall(given[0], arguments, arity, NULL);
    goto done;
  }
  addresses[size] = PyLong_AsSize_t(stream);
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(steps); i++)
    if (!run_step(PyTuple_GET_ITEM(steps, i), slots, packed)) goto done;
  results = PyObject_CallOneArg(given[5], slots);
done:
  Py_XDECREF(stream);
  Py_XDECREF(slots);
  Py_XDECREF(packed);
  return results;
}

#define FAST(name) {#name, (PyCFunction)(void (*)(void))name, METH_FASTCALL}
static PyMethodDef methods[] = {FAST(key), FAST(find), FAST(replay), {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "perfkernels_replay", NULL, -1, methods};

PyMODINIT_FUNC PyInit_perfkernels_replay(void) {
  data_ptr = PyUnicode_InternFromString("data_ptr"), numel = PyUnicode_InternFromString("numel");
  return data_ptr && numel ? PyModule_Create(&definition) : NULL;
}
