load("//tools/bazel:install.bzl", "installed")
load("//tools/bazel:unity.bzl", "cc_unity_library")

# What needs no device.
cc_unity_library(
    name = "rules",
    srcs = [
        "job/layout.cc",
        "job/message.cc",
    ],
    hdrs = [
        "job/layout.h",
        "job/ledger.h",
        "job/message.h",
    ],
    deps = ["//base"],
)

cc_test(
    name = "job_test",
    size = "small",
    srcs = ["job/job_test.cc"],
    deps = [
        ":rules",
        "@gtest",
    ],
)

cc_library(
    name = "member",
    srcs = ["job/member.cc"],
    hdrs = [
        "buffer.h",
        "job/member.h",
        "report.h",
        "statistics.h",
        "system.h",
    ],
    deps = [
        ":rules",
        "//client:xrcm",
        "@json",
    ],
)

# These use the library's public interface alone, and run on any device.
cc_unity_library(
    name = "jobs",
    srcs = ["main.cc"] + [
        "job/%s.%s" % (job, kind)
        for job in ("alltoall", "footprint", "one_sided", "pair")
        for kind in ("cc", "h")
    ],
    deps = [":member"],
)

cc_binary(
    name = "xrcm-bench",
    deps = [":jobs"],
)

cc_unity_library(
    name = "comparisons",
    srcs = glob(["compare/*"]),
    deps = [
        ":member",
        "//proto:client_grpc",
        "//proto:constants",
        "//proto:peer_grpc",
        "//verbs_core:port",
    ],
)

cc_binary(
    name = "xrcm-compare",
    linkopts = [
        "-Wl,-rpath,$$ORIGIN/../../lib",
        "-Wl,--export-dynamic-symbol=XrcmCountedPass",
    ],
    deps = [
        ":comparisons",
        "//tools/runtime:old_glibc",
    ],
)

installed(
    name = "comparisons_installed",
    files = {":xrcm-compare": "libexec/xrcm/"},
)

installed(
    name = "installed",
    files = {
        ":xrcm-bench": "bin/",
        "xrcm-bench.1": "share/man/man1/",
    },
    visibility = ["//:__pkg__"],
    deps = select({
        # Its times would mean nothing there, and it is slow to compile.
        "//tools/runtime:asan": [],
        "//conditions:default": [":comparisons_installed"],
    }),
)
