load("//provider:layer.bzl", "provider_library")

provider_library(
    name = "protocol",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = [
        "//provider/api:__pkg__",
        "//provider/simulation:__pkg__",
    ],
    deps = [
        "//provider/channel",
        "//provider/common",
        "//provider/memory",
    ],
)
