load("//tools/bazel:install.bzl", "installed")

filegroup(
    name = "modules",
    srcs = glob(["xrcm_trial/*.py"]),
)

installed(
    name = "installed",
    files = {
        ":modules": "share/xrcm/python/xrcm_trial/",
        "xrcm-report": "bin/",
        "xrcm-report.1": "share/man/man1/",
        "xrcm-trial": "bin/",
        "xrcm-trial.1": "share/man/man1/",
    },
    visibility = ["//visibility:public"],
    deps = ["//tests/conformance:shipped"],
)
