package(default_visibility = [
    "//client:__subpackages__",
    "//daemon:__subpackages__",
    "//tests:__subpackages__",
])

cc_library(
    name = "names",
    srcs = [
        "escape.cc",
        "hostlist.cc",
    ],
    hdrs = [
        "escape.h",
        "hostlist.h",
    ],
    deps = ["//verbs_core:result"],
)

cc_test(
    name = "names_test",
    size = "small",
    srcs = ["names_test.cc"],
    deps = [
        ":names",
        "@gtest",
    ],
)
