load("//tools/bazel:unity.bzl", "cc_unity_library")

cc_unity_library(
    name = "simulation",
    testonly = True,
    srcs = [
        "ledger.cc",
        "rank.cc",
        "schedule.cc",
    ],
    hdrs = [
        "checked_counters.h",
        "ledger.h",
        "rank.h",
        "schedule.h",
    ],
    # Half the time to compile, for a little more to run.
    copts = ["-O1"],
    deps = [
        "//provider/protocol",
        "//provider/rail:fake",
    ],
)

# protocol/ and channel/, with one thread and a clock that the test moves.
cc_test(
    name = "simulation_test",
    srcs = [
        "channel_test.cc",
        "fabric_pacer_test.cc",
        "matching_test.cc",
        "simulation_test.cc",
    ],
    deps = [
        ":simulation",
        "@gtest",
    ],
)

# The whole provider but the XRC rail, with its real threads.
cc_test(
    name = "threads_test",
    srcs = ["threads_test.cc"],
    tags = ["tsan"],
    deps = [
        "//provider/api",
        "//provider/rail:fake",
        "@gtest",
    ],
)

# One-sided operations over the fake rail, with one thread and a clock that the test moves.
cc_test(
    name = "rma_schedule_test",
    srcs = [
        "checked_counters.h",
        "rma_model.cc",
        "rma_model.h",
        "rma_schedule_test.cc",
    ],
    # Half the time to compile, for a little more to run.
    copts = ["-O1"],
    deps = [
        "//provider/protocol",
        "//provider/rail:fake",
        "@gtest",
    ],
)
