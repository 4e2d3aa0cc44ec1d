# Everything but sim/, which shares no code with the product.
package(default_visibility = ["//:product_and_tests"])

exports_files(["include/xrcm/result.h"])

# The part that libxrcm's public headers include.
cc_library(
    name = "result",
    hdrs = ["include/xrcm/result.h"],
    includes = ["include"],
)

cc_library(
    name = "base",
    srcs = [
        "escape.cc",
        "hostlist.cc",
    ],
    hdrs = [
        "error.h",
        "escape.h",
        "fd.h",
        "hostlist.h",
        "try.h",
    ],
    deps = [":result"],
)

cc_test(
    name = "names_test",
    size = "small",
    srcs = ["names_test.cc"],
    deps = [
        ":base",
        ":node_names",
        "@gtest",
    ],
)

cc_library(
    name = "memlock",
    srcs = ["memlock.cc"],
    hdrs = ["memlock.h"],
)

cc_library(
    name = "thread",
    srcs = ["thread.cc"],
    hdrs = ["thread.h"],
)

cc_library(
    name = "node_names",
    srcs = ["node_names.cc"],
    hdrs = ["node_names.h"],
)
