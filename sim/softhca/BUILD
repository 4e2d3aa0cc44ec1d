load("//tools/bazel:install.bzl", "installed")
load("//tools/bazel:unity.bzl", "cc_unity_library")

package(default_visibility = [
    "//sim:__subpackages__",
    "//tests:__subpackages__",
])

# What the broker and the library agree on.
cc_unity_library(
    name = "common",
    srcs = glob(["common/*.cc"]),
    hdrs = glob(["common/*.h"]) + ["control.h"],
    visibility = ["//visibility:private"],
)

# The broker, and the calls that steer it.
cc_unity_library(
    name = "control",
    srcs = glob(["broker/*"]) + ["control.cc"],
    hdrs = ["control.h"],
    linkopts = ["-pthread"],
    deps = [":common"],
)

# A target of its own, because it declares libibverbs' calls without their arguments.
cc_library(
    name = "unsupported",
    srcs = ["lib/unsupported.cc"],
    visibility = ["//visibility:private"],
    alwayslink = True,
)

# One unit also lets the compiler inline along the data path.
cc_unity_library(
    name = "verbs",
    srcs = glob(
        [
            "lib/*.cc",
            "lib/*.h",
        ],
        exclude = [
            "lib/mapping_watch.h",
            "lib/memory_calls.cc",
            "lib/unsupported.cc",
        ],
    ),
    hdrs = ["lib/mapping_watch.h"],
    copts = ["-fno-semantic-interposition"],
    visibility = ["//visibility:private"],
    deps = [":common"],
    alwayslink = True,
)

# A target of its own, so that the library's calls of free are not inlined: like its mallocs, they
# must go to the process's allocator.
cc_library(
    name = "memory_calls",
    srcs = ["lib/memory_calls.cc"],
    visibility = ["//visibility:private"],
    deps = [":verbs"],
    alwayslink = True,
)

# It is loaded into every process of a node, so it brings no library along: a program may need a
# newer libstdc++ than the system's.
cc_binary(
    name = "libsofthca.so",
    features = ["-supports_start_end_lib"],
    linkopts = [
        "-fuse-ld=bfd",
        "-pthread",
        "-static-libgcc",
        "-l:libstdc++.a",
        "-Wl,--as-needed,-Bsymbolic,--version-script=$(location lib/exports.lds)",
        "-Wl,--export-dynamic-symbol=free,--export-dynamic-symbol=realloc",
    ],
    linkshared = True,
    deps = [
        "lib/exports.lds",
        ":memory_calls",
        ":unsupported",
        ":verbs",
        "//tools/runtime:find_object",
        "//tools/runtime:old_glibc",
    ],
)

installed(
    name = "installed",
    files = {":libsofthca.so": "lib/"},
    visibility = [
        "//:__pkg__",
        "//sim:__subpackages__",
        "//tests:__subpackages__",
    ],
)
