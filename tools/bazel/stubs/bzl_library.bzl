"""Bazel 7 loads this from Skylib, to list its own Starlark files."""

def bzl_library(name, **_kwargs):
    native.filegroup(name = name)
