load("//provider:layer.bzl", "provider_library")
load("//tools/bazel:unity.bzl", "cc_unity_library")

provider_library(
    name = "shm",
    srcs = [
        "buffer_pool.cc",
        "driver.cc",
        "inbox.cc",
        "local_peer.cc",
        "peer_table.cc",
        "segment.cc",
        "shm_rail.cc",
        "socket.cc",
        "uninherited_fd.cc",
    ],
    hdrs = glob(
        ["*.h"],
        exclude = ["test_endpoint.h"],
    ),
    visibility = ["//provider:__pkg__"],
    deps = [
        "//base",
        "//provider/common",
        "//provider/rail",
    ],
)

cc_unity_library(
    name = "cases",
    testonly = True,
    srcs = glob(["*_test.cc"]) + ["test_endpoint.h"],
    copts = ["-O1"],
    deps = [
        ":shm",
        "@gtest",
    ],
    alwayslink = True,
)

cc_test(
    name = "shm_test",
    size = "small",
    tags = ["tsan"],
    deps = [":cases"],
)

cc_binary(
    name = "scale_bench",
    srcs = [
        "scale_bench.cc",
        "test_endpoint.h",
    ],
    deps = [":shm"],
)
