package(default_visibility = ["//daemon:__subpackages__"])

cc_library(
    name = "store",
    srcs = ["database.cc"],
    hdrs = ["database.h"],
    deps = [
        "//daemon/core:rows",
        "//verbs_core:types",
        "@sqlite",
    ],
)
