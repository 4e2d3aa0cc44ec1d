#!/usr/bin/python3
"""Stands in for xrcmd in tests of xrcm-sim, and shows what its service manager gave it.

It answers one request on each connection to its socket: a line of JSON, [verb, argument...].
It echoes whatever arrives on its peer port.
"""

import json
import os
import socket
import sys
import threading
import tomllib


def notify(text, fds=()):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.connect(os.environ["NOTIFY_SOCKET"])
        socket.send_fds(manager, [text.encode()], fds)


def barrier():
    closed, theirs = os.pipe()
    notify("BARRIER=1", [theirs])
    os.close(theirs)
    os.read(closed, 1)
    os.close(closed)


def park(name, copies=1):
    fd = os.memfd_create(name)
    os.write(fd, name.encode())
    for _ in range(copies):
        notify(f"FDSTORE=1\nFDNAME={name}\nFDPOLL=0", [fd])


def park_broken_pipe(name, more):
    ours, theirs = os.pipe()
    notify(f"FDSTORE=1\nFDNAME={name}\n{more}", [theirs])
    os.close(ours)


def echo(connection):
    with connection:
        while data := connection.recv(65536):
            connection.sendall(data)


def serve_peers(listener):
    while True:
        threading.Thread(target=echo, args=[listener.accept()[0]], daemon=True).start()


def main():
    if how := os.environ.get("FAIL"):
        print("cannot go on", flush=True)
        os.kill(os.getpid(), 9) if how == "kill" else sys.exit(1)
    with open(sys.argv[2], "rb") as file:
        config = tomllib.load(file)
    assert int(os.environ["LISTEN_PID"]) == os.getpid()
    names = os.environ["LISTEN_FDNAMES"].split(":")
    assert len(names) == int(os.environ["LISTEN_FDS"])
    fds = {name: fd for fd, name in enumerate(names, 3)}

    host, port = config["peers"]["listen"].split(":")
    peers = socket.create_server((host, int(port)), reuse_port=True)
    threading.Thread(target=serve_peers, args=[peers], daemon=True).start()
    verbs = {
        "park": park,
        "park-broken-pipe": park_broken_pipe,
        "notify": notify,
        "names": lambda: names,
        "read": lambda name: os.pread(fds[name], 100, 0).decode(),
        "getenv": os.environ.get,
        "uid": os.getuid,
    }
    listener = socket.socket(fileno=fds["grpc"])
    notify("READY=1")
    while True:
        with listener.accept()[0] as caller, caller.makefile() as lines:
            verb, *arguments = json.loads(lines.readline())
            result = verbs[verb](*arguments)
            barrier()
            caller.sendall(json.dumps(result).encode() + b"\n")


main()
