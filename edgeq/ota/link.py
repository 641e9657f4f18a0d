"""One MQTT connection that stays up, on a thread of its own.

paho speaks the protocol, and only that thread touches it. This adds what paho leaves out: jittered
reconnects, subscribing again, a bounded outgoing queue, a limit on incoming size, and callbacks
whose exceptions do not end the thread. While the socket is full nothing is read, so a peer that
asks faster than the network carries is slowed down by TCP and not buffered in memory.
"""

import logging
import secrets
import select
import socket
import ssl
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from paho.mqtt.client import Client, MQTTMessage
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.reasoncodes import ReasonCode

from edgeq.backoff import backoff
from edgeq.ota.broker import Broker
from edgeq.ota.errors import Unreachable

log = logging.getLogger(__name__)

KEEPALIVE = 30  # seconds
LONGEST_PAUSE = 30.0  # between attempts to connect
LARGEST_PACKET = 1 << 16
_HANDSHAKE = 15.0
_TICK = 2.0
_CLOSED = "closed the connection"


class _Client(Client):
    def _sock_recv(self, bufsize: int) -> bytes:
        """Keep only the ends of an oversized packet. paho would gather up to 256 MB, and has no
        public way to refuse one; hanging up would not do, since the packet may be retained."""
        del self._in_packet["packet"][LARGEST_PACKET:]
        return super()._sock_recv(min(bufsize, LARGEST_PACKET))


class Link:
    """Callbacks run on the link's thread, and hold up all its traffic while they do.

    `on_idle` runs when there is nothing to read or write, and says whether it found work to do.
    """

    def __init__(
        self,
        broker: Broker,
        name: str,
        subscriptions: Sequence[str] = (),
        on_message: Callable[[str, bytes], None] = lambda topic, payload: None,
        on_connect: Callable[[], None] = lambda: None,
        will: tuple[str, bytes] | None = None,
        backlog: int = 1024,
        on_idle: Callable[[], bool] = lambda: False,
    ) -> None:
        self.connected = False  # and subscribed
        self.problem: str | None = None  # why the last connection failed, until one succeeds
        self.last_tick = time.monotonic()  # for a watchdog: under a minute old while all is well
        self.quiet = False  # its owner reports `problem`, so the log need not
        self._broker, self._name, self._subscriptions = broker, name, subscriptions
        self._on_message, self._on_connect, self._will = on_message, on_connect, will
        self._tls = broker.tls_context() if broker.tls else None
        self._outbox: deque[tuple[str, bytes, bool]] = deque()
        self._backlog, self._on_idle, self._busy = backlog, on_idle, False
        self._events: deque[Callable[[], object]] = deque()
        self._stopping = threading.Event()
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._wake_writer.setblocking(False)
        self._thread = threading.Thread(target=self._run, name=f"mqtt-{name}", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Send what is queued, then the will, and disconnect."""
        if self._will:
            self.publish(*self._will)
        self._stopping.set()
        self._wake()
        if self._thread.is_alive():
            self._thread.join(_TICK)  # it may be stuck resolving a name

    def publish(self, topic: str, payload: bytes, retain: bool = False) -> bool:
        """Queue a QoS 0 message, from any thread. False if it was dropped: offline, or too many."""
        if not self.connected or len(self._outbox) >= self._backlog:
            return False
        self._outbox.append((topic, payload, retain))
        if len(self._outbox) == 1 and threading.current_thread() is not self._thread:
            self._wake()
        return True

    def _wake(self) -> None:
        with suppress(OSError):  # already full of wake-ups, or closed
            self._wake_writer.send(b".")

    def _run(self) -> None:
        failures = 0
        with self._wake_reader, self._wake_writer:
            while not self._stopping.is_set():
                began = self.last_tick = time.monotonic()
                try:
                    self._converse()
                except (OSError, UnicodeError, Unreachable) as error:
                    problem = _explain(error, self._broker, self.connected)
                    if problem != self.problem and not self.quiet:
                        log.warning("%s", problem)
                    self.problem = problem
                lasted = self.connected and time.monotonic() - began > _TICK
                failures = 1 if lasted else failures + 1
                self.connected = False
                self._outbox.clear()
                self._events.clear()
                self._stopping.wait(backoff(failures, most=LONGEST_PAUSE, jitter=0.9))

    def _converse(self) -> None:
        client = self._client()
        client.connect(self._broker.host, self._broker.port, KEEPALIVE)
        connection: Any = client.socket()
        if connection is None:
            raise Unreachable(_CLOSED)
        with connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            poller = select.poll()
            poller.register(self._wake_reader, select.POLLIN)
            deadline = time.monotonic() + _HANDSHAKE
            while not (self._stopping.is_set() and not self._outbox):
                self._exchange(client, connection, poller)
                while self._events:
                    self._events.popleft()()
                if client.socket() is None:
                    raise Unreachable(_CLOSED)
                if not self.connected and time.monotonic() > deadline:
                    raise Unreachable("does not answer in MQTT. Check the port, and mqtt or mqtts")
            client.disconnect()

    def _exchange(self, client: Client, connection: Any, poller: select.poll) -> None:
        """Write what can be written, then wait for the socket and read at most one packet."""
        while self._outbox and not client.want_write():
            topic, payload, retain = self._outbox.popleft()
            client.publish(topic, payload, retain=retain)
        if client.socket() is None:
            return
        if client.want_write():
            poller.register(connection, select.POLLOUT)
            self._wait(poller, connection, _TICK)
            client.loop_write()
        elif not self._stopping.is_set():
            poller.register(connection, select.POLLIN)
            patience = 0 if self._busy else _TICK
            if (self._tls and connection.pending()) or self._wait(poller, connection, patience):
                client.loop_read()
                self._busy = True
            else:
                self._busy = bool(self._call(self._on_idle))
        if (now := time.monotonic()) - self.last_tick >= _TICK / 2:
            self.last_tick = now
            client.loop_misc()

    def _wait(self, poller: select.poll, connection: Any, seconds: float) -> bool:
        ready = dict(poller.poll(1000 * seconds))
        if self._wake_reader.fileno() in ready:
            self._wake_reader.recv(4096)
        return connection.fileno() in ready

    def _client(self) -> Client:
        # The random part keeps a client from throwing another off the broker by using its id.
        client = _Client(CallbackAPIVersion.VERSION2, f"edgeq-{self._name}-{secrets.token_hex(4)}")
        client.connect_timeout = _HANDSHAKE
        if self._tls:
            client.tls_set_context(self._tls)
        if self._broker.username:
            client.username_pw_set(self._broker.username, self._broker.password)
        if self._will:
            client.will_set(*self._will)

        # paho calls these with a lock held, under which it would not write; so they only take note.
        def on_connack(_: Client, __: Any, ___: Any, code: ReasonCode, ____: Any) -> None:
            self._events.append(lambda: self._subscribe(client, code))

        def on_suback(_: Client, __: Any, ___: int, codes: list[ReasonCode], ____: Any) -> None:
            self._events.append(lambda: self._ready(codes))

        def on_message(_: Client, __: Any, message: MQTTMessage) -> None:
            self._events.append(lambda: self._call(self._deliver, message))

        client.on_connect = on_connack
        client.on_subscribe = on_suback
        client.on_message = on_message
        return client

    def _subscribe(self, client: Client, code: ReasonCode) -> None:
        if code.is_failure:
            raise Unreachable(f"refused the login ({code}). Check the credentials in [broker]")
        if self._subscriptions:
            client.subscribe([(topic, 0) for topic in self._subscriptions])
        else:
            self._ready([])

    def _ready(self, codes: list[ReasonCode]) -> None:
        if any(code.is_failure for code in codes):
            raise Unreachable("refused a subscription. Check its access rules for this device")
        log.info("connected to %s", self._broker.url)
        self.connected, self.problem = True, None
        self._call(self._on_connect)

    def _deliver(self, message: MQTTMessage) -> None:
        if len(message.topic) + len(message.payload) < LARGEST_PACKET - 2:
            self._on_message(message.topic, bytes(message.payload))

    @staticmethod
    def _call(callback: Callable[..., object], *arguments: Any) -> object:
        try:
            return callback(*arguments)
        except Exception:
            log.exception("an MQTT callback failed")
            return None


def try_broker(broker: Broker, subscriptions: Sequence[str] = ()) -> None:
    """Connect once, or raise `Unreachable` with the reason."""
    link = Link(broker, "probe", subscriptions)
    link.quiet = True
    link.start()
    while not link.connected and not link.problem:
        time.sleep(0.02)
    problem = link.problem
    link.stop()
    if problem:
        raise Unreachable(problem)


def _explain(error: Exception, broker: Broker, was_connected: bool) -> str:
    if isinstance(error, Unreachable):
        cause = str(error)
        if cause == _CLOSED and not was_connected:
            cause += ". Check the port, mqtt or mqtts, and the login, which `edgeq enroll` makes"
    elif isinstance(error, ssl.SSLCertVerificationError):
        dated = "not yet valid" in error.verify_message or "expired" in error.verify_message
        fix = "Check this machine's clock" if dated else "Check the host name and `ca` in [broker]"
        cause = f"has a certificate that fails verification: {error.verify_message}. {fix}"
    elif isinstance(error, ssl.SSLError):
        cause = f"failed at TLS ({error.reason}). Check the port and the client certificate"
    else:
        cause = f"cannot be reached: {getattr(error, 'strerror', None) or error}"
    return f"the broker at {broker.url} {cause}."
