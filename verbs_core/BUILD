package(default_visibility = [
    "//bench:__pkg__",
    "//client:__subpackages__",
    "//daemon:__subpackages__",
    "//tests:__subpackages__",
])

# Plain values. Nothing here includes or links rdma-core.
cc_library(
    name = "types",
    srcs = ["address.cc"],
    hdrs = [
        "address.h",
        "numbers.h",
        "rail_spec.h",
    ],
    deps = ["//base"],
)

# Values in the terms of <infiniband/verbs.h>, without a call to it.
cc_library(
    name = "path",
    srcs = [
        "path.cc",
        "transitions.cc",
    ],
    hdrs = [
        "path.h",
        "transitions.h",
    ],
    deps = [":types"],
)

cc_library(
    name = "verbs_core",
    srcs = [
        "context.cc",
        "cq.cc",
        "handle.cc",
        "memory.cc",
        "qp.cc",
        "sizes.h",
        "xrc.cc",
    ],
    hdrs = [
        "context.h",
        "cq.h",
        "handle.h",
        "memory.h",
        "qp.h",
        "xrc.h",
    ],
    deps = [
        ":path",
        "@ibverbs",
    ],
)

cc_library(
    name = "port",
    srcs = [
        "port.cc",
        "port_choice.cc",
    ],
    hdrs = [
        "port.h",
        "port_choice.h",
    ],
    deps = [":verbs_core"],
)

cc_library(
    name = "port_counters",
    srcs = ["port_counters.cc"],
    hdrs = ["port_counters.h"],
    deps = ["@ibverbs"],
)

cc_test(
    name = "port_counters_test",
    size = "small",
    srcs = ["port_counters_test.cc"],
    deps = [
        ":port_counters",
        "@gtest",
    ],
)

# The one user of librdmacm, kept apart so that libxrcm does not load it.
cc_library(
    name = "route",
    srcs = ["route.cc"],
    hdrs = ["route.h"],
    visibility = [
        "//daemon:__subpackages__",
        "//tests:__subpackages__",
    ],
    deps = [
        ":path",
        "@rdma",
    ],
)

cc_library(
    name = "probe",
    srcs = ["probe.cc"],
    hdrs = ["probe.h"],
    deps = [":verbs_core"],
)

cc_test(
    name = "rules_test",
    size = "small",
    srcs = ["rules_test.cc"],
    deps = [
        ":port",
        "@gtest",
    ],
)
