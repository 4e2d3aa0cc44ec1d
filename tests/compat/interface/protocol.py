"""Surveys of the gRPC protocol: what the installed .proto files declare, and what xrcmd serves."""

import grpc
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorSet

from harness import DEADLINE, Cluster
from harness.caller import CHANNEL_OPTIONS

from .programs import output_of


def _read_files(tree, scratch):
    protos, compiled = tree / "share/xrcm/proto", scratch / "descriptors"
    output_of("/usr/bin/protoc", f"-I{protos}", "-o", compiled, *protos.rglob("*.proto"))
    return FileDescriptorSet.FromString(compiled.read_bytes()).file


def _methods(files):
    """(path, descriptor) pairs."""
    return [(f"/{file.package}.{service.name}/{method.name}", method)
            for file in files for service in file.service for method in service.method]


def _describe_field(message, field):
    words = [field.type_name[1:] or FieldDescriptorProto.Type.Name(field.type)[5:].lower()]
    if field.label == field.LABEL_REPEATED:
        words.insert(0, "repeated")
    elif field.proto3_optional:
        words.insert(0, "optional")
    elif field.HasField("oneof_index"):
        words.append(f"in oneof {message.oneof_decl[field.oneof_index].name}")
    return f"{field.name} = {field.number}: {' '.join(words)}"


def _describe_types(scope, messages, enums):
    for enum in enums:
        yield from (f"enum {scope}.{enum.name} {item.name} = {item.number}" for item in enum.value)
    for message in messages:
        name = f"{scope}.{message.name}"
        yield from (f"field {name} {_describe_field(message, field)}" for field in message.field)
        yield from _describe_types(name, message.nested_type, message.enum_type)


def declarations(tree, scratch):
    files = _read_files(tree, scratch)
    for file in files:
        yield from _describe_types(file.package, file.message_type, file.enum_type)
    for path, method in _methods(files):
        yield (f"rpc {path}({'stream ' * method.client_streaming}{method.input_type[1:]}) "
               f"returns {'stream ' * method.server_streaming}{method.output_type[1:]}")


def served_rpcs(tree, scratch):
    """The RPCs for which the daemon's Unix socket has a handler. Each gets an empty request."""
    with Cluster(tree, 1) as cluster, grpc.insecure_channel(f"unix:{cluster.socket('n0')}",
                                                            CHANNEL_OPTIONS) as channel:
        for path, _ in _methods(_read_files(tree, scratch)):
            try:
                next(channel.unary_stream(path)(b"", timeout=DEADLINE))
            except grpc.RpcError as error:
                # The daemon's own refusals carry an errno. gRPC's "no such method" has none.
                if "xrcm-errno" not in dict(error.trailing_metadata()):
                    continue
            yield path
