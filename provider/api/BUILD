load("//provider:layer.bzl", "provider_library")

provider_library(
    name = "api",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = [
        "//provider:__pkg__",
        "//provider/simulation:__pkg__",
    ],
    deps = [
        "//base",
        "//provider/common",
        "//provider/memory",
        "//provider/protocol",
        "//provider/rail",
    ],
)
