package(default_visibility = ["//tests:__subpackages__"])

cc_binary(
    name = "ring",
    srcs = ["ring.cc"],
    deps = ["//client:xrcm"],
)

cc_binary(
    name = "put",
    srcs = ["put.c"],
    deps = ["//client:xrcm"],
)
