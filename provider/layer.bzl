"""A library of the provider."""

load("//tools/bazel:unity.bzl", "cc_unity_library")

def provider_library(name, **kwargs):
    # A small message passes through a dozen short functions in four layers. Link-time optimisation
    # merges them, given more room to inline than usual, and turns the calls through the layers'
    # interfaces into direct ones.
    cc_unity_library(
        name = name,
        copts = ["-fno-plt", "-fvisibility=hidden"] + select({
            "//provider:optimised": [
                "-O3",
                "-flto",
                "--param=max-inline-insns-auto=120",
                # One wide load of fields that were just stored one by one stalls the CPU.
                "-fno-tree-slp-vectorize",
            ],
            "//conditions:default": [],
        }),
        linkopts = ["-flto-partition=one"],
        **kwargs
    )
