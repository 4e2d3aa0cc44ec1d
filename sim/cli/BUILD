load("//tools/bazel:install.bzl", "installed")
load("//tools/bazel:unity.bzl", "cc_unity_library")

cc_unity_library(
    name = "cli",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    # Nothing here is on a hot path, and the argument and JSON parsers are slow to optimise.
    copts = ["-O1"],
    deps = [
        "//sim/softhca:control",
        "@json",
        "@toml",
    ],
)

cc_binary(
    name = "xrcm-sim",
    deps = [":cli"],
)

installed(
    name = "installed",
    files = {
        ":xrcm-sim": "bin/",
        "xrcm-sim.1": "share/man/man1/",
    },
    visibility = [
        "//:__pkg__",
        "//tests:__subpackages__",
    ],
)
