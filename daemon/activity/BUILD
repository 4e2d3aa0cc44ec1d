package(default_visibility = ["//daemon:__subpackages__"])

cc_library(
    name = "activity",
    srcs = ["activity_reader.cc"],
    hdrs = ["activity_reader.h"],
    deps = [
        "//base",
        "//base/proc",
        "//daemon/core",
        "//daemon/system",
        "//proto:counter_reader",
    ],
)
