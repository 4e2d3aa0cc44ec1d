load("//tools/bazel:install.bzl", "installed")
load("//tools/bazel:unity.bzl", "cc_unity_library")

cc_unity_library(
    name = "rank",
    srcs = glob(["rank/*"]),
    deps = [
        "//client:xrcm",
        "@json",
    ],
)

cc_binary(
    name = "test_rank",
    linkopts = ["-pthread"],
    deps = [":rank"],
)

cc_binary(
    name = "data_path_probe",
    srcs = ["data_path_probe.cc"],
    linkopts = ["-rdynamic"],
    deps = ["//client:xrcm"],
)

cc_binary(
    name = "counters_probe",
    srcs = ["counters_probe.c"],
    deps = ["//client:xrcm"],
)

cc_unity_library(
    name = "host",
    srcs = glob(["host/*"]),
    deps = [
        "//client:xrcm",
        "@json",
    ],
    alwayslink = True,
)

cc_binary(
    name = "host_probe",
    linkopts = ["-rdynamic"],
    deps = [":host"],
)

installed(
    name = "ranks_installed",
    files = {
        ":host_probe": "libexec/",
        ":test_rank": "libexec/",
    },
    visibility = ["//tests:__pkg__"],
)

installed(
    name = "installed",
    files = {
        ":counters_probe": "libexec/",
        ":data_path_probe": "libexec/",
        "//client/examples:put": "libexec/example_put",
        "//client/examples:ring": "libexec/example_ring",
    },
    visibility = ["//tests:__subpackages__"],
    deps = [":ranks_installed"],
)
