load("//tools/bazel:install.bzl", "installed")

cc_library(
    name = "control",
    hdrs = ["control.h"],
    visibility = [
        "//sim:__subpackages__",
        "//tests:__subpackages__",
    ],
)

installed(
    name = "installed",
    visibility = [
        "//:__pkg__",
        "//sim:__subpackages__",
        "//tests:__subpackages__",
    ],
)
