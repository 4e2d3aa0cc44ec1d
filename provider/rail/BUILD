load("//provider:layer.bzl", "provider_library")
load("//tools/bazel:unity.bzl", "cc_unity_library")

provider_library(
    name = "rail",
    srcs = ["rail_names.cc"],
    hdrs = [
        "rail.h",
        "rail_names.h",
    ],
    visibility = [
        "//provider/api:__pkg__",
        "//provider/channel:__pkg__",
        "//provider/shm:__pkg__",
    ],
    deps = [
        "//provider/common",
        "//provider/memory",
    ],
)

provider_library(
    name = "nearness",
    srcs = ["nearness.cc"],
    hdrs = ["nearness.h"],
    deps = ["//provider/memory"],
)

cc_test(
    name = "nearness_test",
    size = "small",
    srcs = ["nearness_test.cc"],
    deps = [
        ":nearness",
        "@gtest",
    ],
)

# The only part of the provider that knows verbs or libxrcm.
provider_library(
    name = "xrc",
    srcs = [
        "closing.cc",
        "receive_buffers.cc",
        "reopening_rail.cc",
        "resolve_ahead.cc",
        "ring_claims.cc",
        "shared_counters.cc",
        "xrc_client.cc",
        "xrc_rail.cc",
        "xrc_rails.cc",
    ],
    hdrs = [
        "closing.h",
        "receive_buffers.h",
        "reopening_rail.h",
        "resolve_ahead.h",
        "ring_claims.h",
        "shared_counters.h",
        "xrc_client.h",
        "xrc_rail.h",
        "xrc_rails.h",
    ],
    visibility = ["//provider:__pkg__"],
    deps = [
        ":nearness",
        ":rail",
        "//base",
        "//base:memlock",
        "//client:xrcm",
        "//provider/memory:packet_buffers",
    ],
)

cc_unity_library(
    name = "fake",
    testonly = True,
    srcs = [
        "fake_fabric.cc",
        "fake_rail.cc",
    ],
    hdrs = [
        "fake_fabric.h",
        "fake_rail.h",
    ],
    # Half the time to compile, for a little more to run.
    copts = ["-O1"],
    visibility = ["//provider/simulation:__pkg__"],
    deps = [
        ":rail",
        "//base",
    ],
)
