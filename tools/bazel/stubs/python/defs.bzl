"""Bazel 7 loads these for its own Python tools, which nothing here uses."""

def _unused(name, **_kwargs):
    native.filegroup(name = name)

py_binary = _unused
py_library = _unused
py_runtime_pair = _unused
py_test = _unused
