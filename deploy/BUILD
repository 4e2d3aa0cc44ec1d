load("//tools/bazel:install.bzl", "installed")

genrule(
    name = "pkg_config",
    srcs = [
        "debian/changelog",
        "xrcm.pc.in",
    ],
    outs = ["xrcm.pc"],
    cmd = """
        version=$$(sed -n '1s/.*(\\(.*\\)).*/\\1/p' $(location debian/changelog))
        sed "s/@VERSION@/$$version/" $(location xrcm.pc.in) >$@
    """,
)

filegroup(
    name = "units",
    srcs = glob(["systemd/*"]),
)

installed(
    name = "installed",
    files = {
        ":pkg_config": "lib/pkgconfig/",
        ":units": "lib/systemd/system/",
        "sysusers.conf": "lib/sysusers.d/xrcm.conf",
        "xrcmd.toml": "share/xrcm/",
    },
    visibility = ["//:__pkg__"],
)
