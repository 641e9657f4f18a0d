"""A worker's main loop: do what the agent asks on standard input, which is a Unix socket.

| Request's "do" | Effect |
|---|---|
| load | Load the release that `spec` describes into the slot `key`. |
| adopt | Answer the app whose connection and shared memory come with the request. |
| commit | Tell the model that it is the one that serves. |
| count | Reply with every slot's counts since the last time. |
| unload | Drain the slot, and reply with its last counts. |

A worker ends when its agent does.
"""

from __future__ import annotations

import os
import signal
import socket
import threading
from typing import Any, NoReturn

from .loaded import Load, Loaded
from .protocol import failure, receive_line, send_line


def serve(load: Load) -> NoReturn:
    # A terminal or systemd signals the whole group. The agent hears it too, and drains us.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    control = socket.socket(fileno=0)
    slots: dict[str, Loaded] = {}
    device = threading.Lock()  # one call at a time: runners and devices need that

    def obey(request: Any, descriptors: list[int]) -> dict[str, Any]:
        do, key = request["do"], request.get("key")
        if do == "load":
            slots[key] = Loaded(request["spec"], load, device)
            return {"memory_size": slots[key].memory_size}
        if do == "adopt":
            slots[key].adopt(request, *descriptors)
        elif do == "commit":
            slots[key].commit()
        elif do == "count":
            return {"slots": {k: slot.take_counts(request["assess"]) for k, slot in slots.items()}}
        elif do == "unload":
            slot = slots.pop(key)
            slot.drain(request["seconds"])
            return {"slots": {key: slot.take_counts(assess=False)}}
        return {}

    try:
        while True:
            request, descriptors = receive_line(control)
            try:
                reply = obey(request, descriptors)
            except Exception as error:
                reply = failure(error)
            send_line(control, reply)
    except ConnectionError:
        os._exit(0)  # without finalizers, which would wait for a call that hangs
