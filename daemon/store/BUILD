package(default_visibility = ["//daemon:__subpackages__"])

cc_library(
    name = "store",
    srcs = [
        "checksum.cc",
        "checksum.h",
        "database.cc",
    ],
    hdrs = ["database.h"],
    deps = [
        "//daemon/core:types",
        "//verbs_core:types",
        "@sqlite",
        "@zlib",
    ],
)

cc_test(
    name = "database_test",
    size = "small",
    srcs = ["database_test.cc"],
    data = ["schema_1.sql"],
    deps = [
        ":store",
        "//daemon/core",
        "@gtest",
        "@sqlite",
    ],
)
