"""What runs a node's messages, in place of the process that Flower would start for each.

It is the outside worker of Flower's `process` isolation, and takes tasks from the Runtime API.
"""

import threading
from collections.abc import Callable
from typing import Any

from flwr.app import Message
from flwr.clientapp import ClientApp

from strategies.flower_internals.hooks import hooking, require

with hooking():
    from flwr.cli.install import install_from_fab
    from flwr.clientapp.utils import get_load_client_app_fn
    from flwr.common.constant import SubStatus
    from flwr.proto.runtime_pb2 import AcquireTaskRequest
    from flwr.supercore import interceptors
    from flwr.supercore.constant import TaskType
    from flwr.supercore.heartbeat import HeartbeatSender, make_task_heartbeat_fn_http
    from flwr.supercore.retry import make_simple_http_retry_invoker
    from flwr.supercore.runtime import RuntimeHttpClient
    from flwr.supernode.runtime import run_clientapp as tasks

require(interceptors, "RuntimeTokenHttpInterceptor", "RuntimeVersionHttpInterceptor")
require(tasks, "pull_task_input", "push_message", "push_task_output")
require(RuntimeHttpClient, "AcquireTask")


class Worker:
    """Runs each message in this process, so that the app keeps what it has loaded.

    Args:
        port: That of this process's own Runtime API, on loopback.
        answer: Gets a request and a function that runs the app on it, and returns the reply.
    """

    def __init__(self, port: int, answer: Callable[[Message, Callable[[], Message]], Message]):
        self._address, self._answer = f"127.0.0.1:{port}", answer
        self._apps: dict[str, ClientApp] = {}
        self.mail = threading.Semaphore(0)
        """Released for each message that is whole. Its task is there before that."""

    def serve(self) -> None:
        """Answer messages for ever."""
        wanted = AcquireTaskRequest(supported_task_types=[TaskType.CLIENT_APP])
        while self.mail.acquire():
            with self._client() as client:
                token = client.AcquireTask(wanted).token
            self._work(token)

    def _client(self, *more: Any) -> RuntimeHttpClient:
        chain = [interceptors.RuntimeVersionHttpInterceptor("flwr-clientapp"), *more]
        where = self._address, True, None  # without TLS
        retry = make_simple_http_retry_invoker()
        return RuntimeHttpClient.from_server_address(*where, chain, retry_invoker=retry)

    def _work(self, token: str) -> None:
        with self._client(interceptors.RuntimeTokenHttpInterceptor(token)) as client:
            heartbeat = HeartbeatSender(make_task_heartbeat_fn_http(client))
            heartbeat.start()
            request, context, run, fab = tasks.pull_task_input(client)
            reply = self._answer(request, lambda: self._app(run, fab)(request, context))
            tasks.push_message(client, reply, context)
            heartbeat.stop()
            tasks.push_task_output(client, None, SubStatus.COMPLETED, "")

    def _app(self, run: Any, fab: Any) -> ClientApp:
        """The run's app. The SuperNode makes no task for one that its owner has not approved."""
        if fab.hash_str not in self._apps:
            install_from_fab(fab.content, skip_prompt=True)
            load = get_load_client_app_fn(default_app_ref="", app_path=None, multi_app=True)
            self._apps = {fab.hash_str: load(run.fab_id, run.fab_version, fab.hash_str)}
        return self._apps[fab.hash_str]
