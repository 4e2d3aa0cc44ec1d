load("//tools/bazel:install.bzl", "installed", "tree")

exports_files([".clang-tidy"])

package_group(
    name = "product_and_tests",
    packages = ["//%s/..." % folder for folder in [
        "base",
        "bench",
        "client",
        "daemon",
        "provider",
        "tests",
        "verbs_core",
        "xrcctl",
    ]],
)

installed(
    name = "installed",
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//bench:installed",
        "//client:installed",
        "//daemon:installed",
        "//deploy:installed",
        "//deploy/monitoring:installed",
        "//deploy/slurm:installed",
        "//proto:installed",
        "//provider:installed",
        "//sim/cli:installed",
        "//sim/softhca:installed",
        "//trial:installed",
        "//xrcctl:installed",
    ],
)

# What tools/install copies to its prefix.
tree(
    name = "dist",
    deps = [":installed"],
)
