load("//provider:layer.bzl", "provider_library")

provider_library(
    name = "channel",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = ["//provider/protocol:__pkg__"],
    deps = [
        "//provider/common",
        "//provider/rail",
    ],
)
