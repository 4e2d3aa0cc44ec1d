"""Lays built files out as they are installed, so that tests run the tree that ships."""

InstallInfo = provider(fields = ["files", "links"])

def _merge(deps):
    files, links = {}, {}
    for dep in deps:
        files.update(dep[InstallInfo].files)
        links.update(dep[InstallInfo].links)
    return files, links

def _installed_impl(ctx):
    files, links = _merge(ctx.attr.deps)
    links.update(ctx.attr.links)
    for target, path in ctx.attr.files.items():
        for file in target.files.to_list():
            files[path + file.basename if path.endswith("/") else path] = file
    return [InstallInfo(files = files, links = links)]

installed = rule(
    doc = "Says where a package's files go under the prefix.",
    implementation = _installed_impl,
    attrs = {
        "files": attr.label_keyed_string_dict(
            doc = "Target to path. A path that ends in / is a directory for all its files.",
            allow_files = True,
        ),
        "links": attr.string_dict(doc = "Path of a symbolic link to its relative target."),
        "deps": attr.label_list(providers = [InstallInfo]),
    },
)

def _tree_impl(ctx):
    files, links = _merge(ctx.attr.deps)
    root = ctx.actions.declare_directory(ctx.label.name)
    commands = ["set -e"]
    for path, file in files.items():
        mode = "755" if path.split("/")[0] in ("bin", "libexec") else "644"
        commands.append("install -D -m %s '%s' '%s/%s'" % (mode, file.path, root.path, path))
    for path, target in links.items():
        commands.append("ln -s '%s' '%s/%s'" % (target, root.path, path))
    ctx.actions.run_shell(
        inputs = files.values(),
        outputs = [root],
        command = "\n".join(commands),
        use_default_shell_env = True,
        # A cache would turn the links into copies.
        execution_requirements = {"local": "1", "no-cache": "1"},
    )
    return [DefaultInfo(files = depset([root]), runfiles = ctx.runfiles([root]))]

tree = rule(
    doc = "A directory that holds what the `installed` targets list.",
    implementation = _tree_impl,
    attrs = {"deps": attr.label_list(providers = [InstallInfo])},
)
