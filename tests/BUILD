load("//tools/bazel:install.bzl", "tree")

# What pytest runs against: the shipped tree, and the test programs under libexec/.
tree(
    name = "tree",
    deps = [
        "//:installed",
        "//tests/cluster:installed",
        "//tests/conformance:installed",
        "//tests/mpi:installed",
        "//tests/verbs_core:installed",
    ],
)
