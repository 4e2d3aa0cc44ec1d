load("//tools/bazel:install.bzl", "installed")
load("//tools/bazel:unity.bzl", "cc_unity_library")

cc_library(
    name = "party",
    srcs = ["party.cc"],
    hdrs = ["party.h"],
    deps = ["@fabric"],
)

cc_unity_library(
    name = "provider_cases",
    srcs = glob(["*_test.cc"]) + [
        "pair.h",
        "rma_pair.h",
    ],
    deps = [
        ":party",
        "@gtest",
    ],
    alwayslink = True,
)

# Not a cc_test: it needs a daemon and a device, which test_provider.py provides.
cc_binary(
    name = "provider_test",
    linkopts = ["-rdynamic"],
    deps = [":provider_cases"],
)

cc_binary(
    name = "provider_peer",
    srcs = ["peer.cc"],
    deps = [":party"],
)

cc_binary(
    name = "provider_echo",
    srcs = ["echo.c"],
    deps = ["@fabric"],
)

cc_binary(
    name = "rma_peer",
    srcs = ["rma_peer.cc"],
    deps = [":party"],
)

installed(
    name = "installed",
    files = {
        ":provider_echo": "libexec/",
        ":provider_peer": "libexec/",
        ":provider_test": "libexec/",
        ":rma_peer": "libexec/",
    },
    visibility = ["//tests:__subpackages__"],
)
