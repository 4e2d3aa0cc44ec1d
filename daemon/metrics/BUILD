cc_library(
    name = "metrics",
    srcs = [
        "http_server.cc",
        "http_server.h",
        "metrics.cc",
    ],
    hdrs = ["metrics.h"],
    linkopts = ["-lcivetweb"],
    visibility = ["//daemon:__subpackages__"],
    deps = [
        "//base:result",
        "//daemon/config:address",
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
