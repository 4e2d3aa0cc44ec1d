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

cc_binary(
    name = "open-mpi-windows.so",
    srcs = ["open_mpi_windows.c"],
    linkopts = [
        "-ldl",
        "-Wl,--as-needed",
    ],
    linkshared = True,
)

cc_binary(
    name = "one-verbs-domain.so",
    srcs = ["one_verbs_domain.c"],
    linkopts = [
        "-ldl",
        "-Wl,--as-needed",
    ],
    linkshared = True,
    deps = ["@fabric"],
)

installed(
    name = "installed",
    files = {
        ":one-verbs-domain.so": "lib/xrcm-sim/",
        ":open-mpi-windows.so": "lib/xrcm-sim/",
        ":xrcm-sim": "bin/",
        "xrcm-sim.1": "share/man/man1/",
    },
    visibility = [
        "//:__pkg__",
        "//tests:__subpackages__",
    ],
)
