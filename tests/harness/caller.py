"""Calls a daemon's local services over plain gRPC, with dictionaries for messages.

It checks nothing, so that tests can send what the library never would. Run as a program, it makes
the calls that it reads from standard input, as whichever user started it.
"""

import json
import sys

import grpc
from google.protobuf import json_format, symbol_database

DEADLINE = 120
# A connection of its own for each channel, made directly.
CHANNEL_OPTIONS = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0),
                   ("grpc.max_receive_message_length", -1)]


class Refused(Exception):
    """`errno` is None if gRPC itself turned the call down, and not the daemon's rules."""

    def __init__(self, errno, message, status):
        super().__init__(errno, message, status)
        self.errno, self.message, self.status = errno, message, status

    @classmethod
    def of(cls, error):
        errno = dict(error.trailing_metadata() or ()).get("xrcm-errno")
        return cls(errno and int(errno), error.details(), error.code().name)


def methods():
    """The descriptors of Client's and Admin's methods, by name."""
    from xrcm.v1 import admin_pb2, client_pb2
    return {method.name: method for module in (client_pb2, admin_pb2)
            for service in module.DESCRIPTOR.services_by_name.values()
            for method in service.methods}


def message_class(descriptor):
    return symbol_database.Default().GetSymbol(descriptor.full_name)


def to_dict(message):
    return json_format.MessageToDict(message, including_default_value_fields=True,
                                     preserving_proto_field_name=True)


class Calls:
    def attach(self, domain, **fields):
        return Client(self, self.call("Attach", domain=domain, **{"create": True, **fields}))


class Caller(Calls):
    """One connection from this process."""

    def __init__(self, socket, options=()):
        self.channel = grpc.insecure_channel(f"unix:{socket}", [*CHANNEL_OPTIONS, *options])
        self._methods = methods()
        self._open = []  # A call that is collected is cancelled.

    def send(self, name, payload, timeout=DEADLINE):
        """Sends any bytes. Returns a function that waits for the (first) reply."""
        method = self._methods[name]
        path = f"/{method.containing_service.full_name}/{name}"
        if name == "Attach":
            call = self.channel.unary_stream(path)(payload)
        else:
            call = self.channel.unary_unary(path).future(payload, timeout=timeout)
        self._open.append(call)

        def reply():
            try:
                data = next(call) if name == "Attach" else call.result()
            except grpc.RpcError as error:
                raise Refused.of(error) from None
            return to_dict(message_class(method.output_type).FromString(data))
        return reply

    def encode(self, name, **fields):
        request = message_class(self._methods[name].input_type)()
        return json_format.ParseDict(fields, request).SerializeToString()

    def begin(self, name, **fields):
        return self.send(name, self.encode(name, **fields))

    def call(self, name, **fields):
        return self.begin(name, **fields)()

    def close(self):
        self.channel.close()


class CallerProcess(Calls):
    """One connection from a process that runs this file."""

    def __init__(self, process):
        self.process = process

    def call(self, name, **fields):
        self.process.send(json.dumps([name, fields]))
        ok, outcome = json.loads(self.process.readline())
        if not ok:
            raise Refused(*outcome)
        return outcome


def destination(node, rank):
    return {"node": node, "key": {"rank": rank}}


def connection(node, endpoint=0, generation=1):
    """The send QP is made up: the daemon only aims its receive QP at that number."""
    return {"id": {"node": node, "endpoint": endpoint, "generation": generation},
            "send_qpn": 1000 + endpoint}


class Client:
    """One open of a domain."""

    def __init__(self, caller, reply):
        self.caller = caller
        self.attached = reply["attached"]
        self.id = self.attached["client_id"]

    def call(self, name, **fields):
        return self.caller.call(name, client_id=self.id, **fields)

    def begin(self, name, **fields):
        return self.caller.begin(name, client_id=self.id, **fields)

    def create_qp(self):
        return self.call("CreateReceiveQp")["qpn"]

    def reserve(self, srqn):
        return self.call("ReserveQueue", srqn=srqn)["incarnation"]

    def publish(self, rank, srqn):
        incarnation = self.reserve(srqn)
        self.call("PublishQueue", incarnation=incarnation, key={"rank": rank})
        return incarnation

    def resolve(self, node, rank, **fields):
        reply = self.call("Resolve", destinations=[destination(node, rank)], **fields)
        return self._only(reply)["queue"]

    def connect(self, node, endpoint=0, generation=1, timeout_ms=DEADLINE * 1000):
        return self._only(self.call("Connect", patience={"timeout_ms": timeout_ms},
                                    connections=[connection(node, endpoint, generation)]))

    def detach(self):
        self.call("Detach")

    @staticmethod
    def _only(reply):
        [result] = reply["results"]
        if "error" in result:
            raise Refused(result["error"]["code"], result["error"]["message"], "OK")
        return result


def main():
    caller = Caller(sys.argv[1])
    for line in sys.stdin:
        name, fields = json.loads(line)
        try:
            outcome = True, caller.call(name, **fields)
        except Refused as refusal:
            outcome = False, refusal.args
        print(json.dumps(outcome), flush=True)


if __name__ == "__main__":
    main()
