load("//tools/bazel:install.bzl", "installed")

cc_binary(
    name = "xrcm-sim",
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
