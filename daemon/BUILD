load("//tools/bazel:install.bzl", "installed")
load("//tools/bazel:unity.bzl", "cc_unity_library")

cc_unity_library(
    name = "daemon",
    srcs = [
        "daemon.cc",
        "monitor.cc",
        "monitor.h",
        "startup.cc",
        "startup.h",
    ],
    hdrs = ["daemon.h"],
    deps = [
        "//daemon/activity",
        "//daemon/config",
        "//daemon/core",
        "//daemon/device",
        "//daemon/metrics",
        "//daemon/services",
        "//daemon/store",
        "//daemon/system",
    ],
)

cc_binary(
    name = "xrcmd",
    srcs = ["main.cc"],
    # CLI11 takes four times as long to optimise as to compile, and runs once.
    copts = [
        "-O0",
        "-U_FORTIFY_SOURCE",
    ],
    deps = [
        ":daemon",
        "//daemon/config",
        "//daemon/system",
        "//proto:constants",
        "//tools/runtime:old_glibc",
    ],
)

installed(
    name = "installed",
    files = {":xrcmd": "bin/"},
    visibility = ["//:__pkg__"],
    deps = ["//daemon/config:installed"],
)
