"""A shared library whose functions are a Python object's methods."""

import ctypes
import inspect
import subprocess

U32 = ctypes.c_uint32  # annotates an argument whose register's upper half means nothing

# Every argument is an integer or a pointer, so one prototype that is long enough serves for all.
_MOST_ARGUMENTS = 11
_Handler = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64))


def put(address, kind, value):
    kind.from_address(address).value = value


def words(address, count):
    return list((ctypes.c_uint64 * count).from_address(address)) if count else []


def put_text(address, size, text):
    data = text.encode()[: size - 1] + b"\0"
    ctypes.memmove(address, data, len(data))


def load_library(compiler, path, methods, invoke):
    """`invoke(name, method, arguments)` gives each call's status. The library's name is its
    file's, so that once it is loaded the bindings find it without a search.
    """
    names = [f"a{n}" for n in range(_MOST_ARGUMENTS)]
    parameters = ", ".join(f"long {name}" for name in names)
    array = f"(long[]){{{', '.join(names)}}}"
    source = "int (*handler)(const char *, long *);\n" + "".join(
        f'int {name}({parameters}) {{ return handler("{name}", {array}); }}\n' for name in methods
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    command = [compiler, "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-xc", "-", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)
    kinds = {
        name: [p.annotation for p in inspect.signature(method).parameters.values()]
        for name, method in methods.items()
    }

    def handle(name, raw):
        name = name.decode()
        values = [U32(raw[n]).value if k is U32 else raw[n] for n, k in enumerate(kinds[name])]
        return invoke(name, methods[name], values)

    library = ctypes.CDLL(str(path))
    library.callback = _Handler(handle)
    address = ctypes.cast(library.callback, ctypes.c_void_p).value
    ctypes.c_void_p.in_dll(library, "handler").value = address
    return library
