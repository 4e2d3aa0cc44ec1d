load("//tools/bazel:unity.bzl", "cc_unity_library")

# What it takes to be a guest in someone else's process: threads, signals and fork.
cc_unity_library(
    name = "host",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = ["//client/lib:__subpackages__"],
    deps = [
        "//base",
        "//base:thread",
    ],
)
