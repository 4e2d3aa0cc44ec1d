load("//tools/bazel:unity.bzl", "cc_unity_library")

package(default_visibility = ["//daemon:__subpackages__"])

cc_unity_library(
    name = "system",
    srcs = [
        "fault_point.cc",
        "log.cc",
        "loop.cc",
        "process.cc",
        "systemd.cc",
        "worker_pool.cc",
    ],
    hdrs = [
        "fault_point.h",
        "log.h",
        "loop.h",
        "process.h",
        "systemd.h",
        "worker_pool.h",
    ],
    deps = [
        "//base",
        "//daemon/core:types",
        "//verbs_core:types",
        "@absl",
        "@systemd",
    ],
)

cc_test(
    name = "system_test",
    size = "small",
    srcs = ["system_test.cc"],
    tags = ["tsan"],
    deps = [
        ":system",
        "@gtest",
    ],
)
