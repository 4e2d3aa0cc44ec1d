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

# What the tsan stage builds with TSan, and lays over that tree.
tree(
    name = "rank_tree",
    deps = [
        "//client:installed",
        "//tests/cluster:ranks_installed",
    ],
)
