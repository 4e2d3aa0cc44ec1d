load("//provider:layer.bzl", "provider_library")

provider_library(
    name = "common",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = ["//provider:__subpackages__"],
    deps = [
        "//base",
        "//base:thread",
        "//client:counters_header",
        "@fabric",
    ],
)
