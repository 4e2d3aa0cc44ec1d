load("//provider:layer.bzl", "provider_library")

provider_library(
    name = "memory",
    srcs = [
        "memory_watch.cc",
        "mr_cache.cc",
        "pin_budget.cc",
    ],
    hdrs = [
        "memory_watch.h",
        "mr_cache.h",
        "pin_budget.h",
        "region.h",
    ],
    visibility = [
        "//provider/api:__pkg__",
        "//provider/protocol:__pkg__",
        "//provider/rail:__pkg__",
        "//provider/simulation:__pkg__",
    ],
    deps = [
        "//base",
        "//provider/common",
    ],
)

provider_library(
    name = "packet_buffers",
    srcs = ["packet_buffers.cc"],
    hdrs = ["packet_buffers.h"],
    visibility = ["//provider/rail:__pkg__"],
    deps = [":memory"],
)

cc_test(
    name = "budget_test",
    size = "small",
    srcs = ["budget_test.cc"],
    tags = ["tsan"],
    deps = [
        ":packet_buffers",
        "@gtest",
    ],
)
