"""What runs a node's messages, in place of the process that Flower would start for each.

It is the outside worker of Flower's `process` isolation, and takes tasks from the Runtime API.
It shares the SuperNode's process, so the pieces of messages go straight to and from its state.
"""

from collections.abc import Callable
from functools import partial
from queue import Queue
from types import SimpleNamespace
from typing import Any

from flwr.app import Message
from flwr.clientapp import ClientApp

from strategies.flower_internals.hooks import hooking, require
from strategies.flower_internals.inflating import inflate

with hooking():
    from flwr.cli.install import install_from_fab
    from flwr.clientapp.utils import get_load_client_app_fn
    from flwr.common.constant import SubStatus
    from flwr.common.serde import context_from_proto, fab_from_proto, run_from_proto
    from flwr.proto.message_pb2 import PushObjectRequest, PushObjectResponse
    from flwr.proto.runtime_pb2 import (
        AcquireTaskRequest,
        PullAppMessagesRequest,
        PullTaskInputRequest,
    )
    from flwr.supercore import interceptors
    from flwr.supercore.constant import TaskType
    from flwr.supercore.heartbeat import HeartbeatSender, make_task_heartbeat_fn_http
    from flwr.supercore.inflatable.inflatable_object import iterate_object_tree
    from flwr.supercore.retry import make_simple_http_retry_invoker
    from flwr.supercore.runtime import RuntimeHttpClient
    from flwr.supercore.task_identity import TaskIdentity
    from flwr.supernode.runtime import run_clientapp as tasks

require(interceptors, "RuntimeTokenHttpInterceptor", "RuntimeVersionHttpInterceptor")
require(tasks, "push_message", "push_task_output")
require(RuntimeHttpClient, "AcquireTask", "PullTaskInput", "PullMessages", "PushMessages")
require(TaskIdentity, "_task_id", "_run_id", "_node_id")


class Worker:
    """Runs each message in this process, so that the app keeps what it has loaded.

    Args:
        port: That of this process's own Runtime API, on loopback.
        answer: Gets a request and a function that runs the app on it, and returns the reply.
    """

    def __init__(self, port: int, answer: Callable[[Message, Callable[[], Message]], Message]):
        self._address, self._answer = f"127.0.0.1:{port}", answer
        self._apps: dict[str, ClientApp] = {}
        self._mail: Queue[Any] = Queue()

    def work_on(self, state: Any) -> None:
        """Return when `serve` has answered the message that is waiting in the SuperNode's state."""
        self._mail.put(state)
        self._mail.join()

    def serve(self) -> None:
        """Answer messages for ever."""
        wanted = AcquireTaskRequest(supported_task_types=[TaskType.CLIENT_APP])
        while True:
            state = self._mail.get()
            with self._client() as client:
                token = client.AcquireTask(wanted).token
            self._work(token, state)
            self._mail.task_done()

    def _client(self, *more: Any) -> RuntimeHttpClient:
        chain = [interceptors.RuntimeVersionHttpInterceptor("flwr-clientapp"), *more]
        where = self._address, True, None  # without TLS
        retry = make_simple_http_retry_invoker()
        return RuntimeHttpClient.from_server_address(*where, chain, retry_invoker=retry)

    def _work(self, token: str, state: Any) -> None:
        with self._client(interceptors.RuntimeTokenHttpInterceptor(token)) as client:
            heartbeat = HeartbeatSender(make_task_heartbeat_fn_http(client))
            heartbeat.start()
            given = client.PullTaskInput(PullTaskInputRequest())
            context, run = context_from_proto(given.context), run_from_proto(given.run)
            TaskIdentity.task_id, TaskIdentity.run_id = given.task_id, run.run_id
            TaskIdentity.node_id = context.node_id
            request, fab = _take_request(client, state.object_store), fab_from_proto(given.fab)
            reply = self._answer(request, lambda: self._app(run, fab)(request, context))
            direct: Any = SimpleNamespace(
                PushMessages=client.PushMessages, PushObject=partial(_store_piece, state)
            )
            tasks.push_message(direct, reply, context)
            heartbeat.stop()
            tasks.push_task_output(client, None, SubStatus.COMPLETED, "")

    def _app(self, run: Any, fab: Any) -> ClientApp:
        """The run's app. The SuperNode makes no task for one that its owner has not approved."""
        if fab.hash_str not in self._apps:
            install_from_fab(fab.content, skip_prompt=True)
            load = get_load_client_app_fn(default_app_ref="", app_path=None, multi_app=True)
            self._apps = {fab.hash_str: load(run.fab_id, run.fab_version, fab.hash_str)}
        return self._apps[fab.hash_str]


def _take_request(client: RuntimeHttpClient, store: Any) -> Message:
    (tree,) = client.PullMessages(PullAppMessagesRequest()).message_object_trees
    contents = {own.object_id: store.get(own.object_id) for own in iterate_object_tree(tree)}
    store.delete(tree.object_id)
    request: Message = inflate(tree.object_id, contents)
    request.metadata.__dict__["_message_id"] = tree.object_id
    return request


def _store_piece(state: Any, piece: PushObjectRequest) -> PushObjectResponse:
    where = piece.run_id, piece.session_id, piece.object_id
    return PushObjectResponse(stored=state.store_object(*where, piece.object_content))
