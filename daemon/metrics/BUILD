cc_library(
    name = "metrics",
    srcs = [
        "http_server.cc",
        "http_server.h",
        "metrics.cc",
    ],
    hdrs = ["metrics.h"],
    visibility = ["//daemon:__subpackages__"],
    deps = [
        "//base:result",
        "//daemon/config:address",
        "@microhttpd",
        "@prometheus",
    ],
)

cc_test(
    name = "metrics_test",
    size = "small",
    srcs = ["metrics_test.cc"],
    deps = [
        ":metrics",
        "@gtest",
    ],
)
