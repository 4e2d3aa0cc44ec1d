load("//tools/bazel:install.bzl", "installed")

# Under libexec/, so that slurm.conf can name them where they are.
installed(
    name = "installed",
    files = {
        "xrcm-epilog": "libexec/xrcm/",
        "xrcm-health": "libexec/xrcm/",
    },
    visibility = ["//visibility:public"],
)
