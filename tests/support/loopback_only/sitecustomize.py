"""Loaded by every Python process that a test starts: it refuses any host but loopback."""

import sys


def refuse_other_hosts(event, args):
    if event == "socket.getaddrinfo":
        host = args[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(args[1], tuple):
        host = args[1][0]
    else:
        return
    host = host.decode() if isinstance(host, bytes) else host
    if host and host not in ("localhost", "::1", "::", "0.0.0.0") and not host.startswith("127."):
        raise PermissionError(f"tests may reach loopback only, not {host}")


sys.addaudithook(refuse_other_hosts)
