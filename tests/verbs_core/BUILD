load("//tools/bazel:install.bzl", "installed")

# Not a cc_test: it needs a device, which test_verbs_core.py and tests/vm provide.
cc_binary(
    name = "verbs_core_test",
    srcs = ["device_test.cc"],
    deps = [
        "//verbs_core",
        "//verbs_core:port",
        "@gtest",
    ],
)

cc_binary(
    name = "probe_end",
    srcs = ["probe_end.cc"],
    deps = [
        "//verbs_core:port",
        "//verbs_core:probe",
        "//verbs_core:route",
    ],
)

installed(
    name = "installed",
    files = {
        ":probe_end": "libexec/",
        ":verbs_core_test": "libexec/",
    },
    visibility = ["//tests:__subpackages__"],
)
