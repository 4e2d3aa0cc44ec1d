load("//tools/bazel:unity.bzl", "cc_unity_library")

cc_unity_library(
    name = "simulation",
    testonly = True,
    srcs = [
        "agenda.h",
        "device.cc",
        "device.h",
        "host.cc",
        "host.h",
        "invariants.cc",
        "network.cc",
        "network.h",
        "rank.cc",
        "rank.h",
        "schedule.cc",
        "world.h",
    ],
    hdrs = ["schedule.h"],
    # Half the time to compile, for a little more to run.
    copts = ["-O1"],
    deps = ["//daemon/core"],
)

cc_test(
    name = "simulation_test",
    srcs = ["simulation_test.cc"],
    deps = [
        ":simulation",
        "@gtest",
    ],
)
