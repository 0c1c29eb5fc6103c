"""What runs a node's messages, in place of the process that Flower would start for each.

It is the outside worker of Flower's `process` isolation, and takes tasks from the Runtime API.
"""

import logging
import threading
import time
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from flwr.app import Context, Error, Message
from flwr.cli.install import install_from_fab
from flwr.clientapp import ClientApp
from flwr.clientapp.utils import get_load_client_app_fn
from flwr.common import log
from flwr.common.constant import ErrorCode, SubStatus
from flwr.proto.runtime_pb2 import AcquireTaskRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.fab import Fab
from flwr.supercore.heartbeat import HeartbeatSender, make_task_heartbeat_fn_http
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor, RuntimeVersionHttpInterceptor
from flwr.supercore.retry import make_simple_http_retry_invoker
from flwr.supercore.run import Run
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supernode.runtime.run_clientapp import pull_task_input, push_message, push_task_output

from floa_app.deploy.live import Live
from floa_app.deploy.trouble import Trouble, TroubleError, told_as
from floa_app.support.spreadsheets import one_line


@dataclass
class Worker:
    address: str
    live: Live
    mail: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(0))
    """Released for each message that is whole. Its task is there before that."""
    _apps: dict[str, ClientApp] = field(default_factory=dict)

    def serve(self) -> None:
        wanted = AcquireTaskRequest(supported_task_types=[TaskType.CLIENT_APP])
        while self.mail.acquire():
            with closing(self._client()) as client:
                token = client.AcquireTask(wanted).token
            self._work(token)

    def _client(self, *interceptors: Any) -> RuntimeHttpClient:
        return RuntimeHttpClient.from_server_address(
            server_address=self.address,
            insecure=True,  # it is this process's own port, on loopback
            root_certificates=None,
            interceptors=[RuntimeVersionHttpInterceptor("flwr-clientapp"), *interceptors],
            retry_invoker=make_simple_http_retry_invoker(),
        )

    def _work(self, token: str) -> None:
        with closing(self._client(RuntimeTokenHttpInterceptor(token))) as client:
            heartbeat = HeartbeatSender(make_task_heartbeat_fn_http(client))
            heartbeat.start()
            request, context, run, fab = pull_task_input(client)
            push_message(client, self._answer(request, context, run, fab), context)
            heartbeat.stop()
            push_task_output(client, None, SubStatus.COMPLETED, "")

    def _answer(self, request: Message, context: Context, run: Run, fab: Fab) -> Message:
        about, started, cause = request.metadata, time.monotonic(), ""
        round_ = int(about.group_id) if about.group_id.isdecimal() else None
        task = one_line(about.message_type.removeprefix("query."))[:40]
        self.live.update({"working": True, "round": round_, "task": task})
        try:
            with told_as(Trouble.APP):  # whatever an approved app raises, only fixed words leave
                reply = self._app(run, fab)(request, context)
        except TroubleError as error:
            log(logging.ERROR, "Cannot %s in round %s: %s", task, round_, cause := error.details)
            failure = Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, str(error))
            reply = Message(failure, reply_to=request)
        seconds = round(time.monotonic() - started, 3)
        self.live.update({"working": False, "seconds": seconds, "error": cause})
        return reply

    def _app(self, run: Run, fab: Fab) -> ClientApp:
        """The SuperNode makes no task for an app that the owner has not approved."""
        if fab.hash_str not in self._apps:
            install_from_fab(fab.content, skip_prompt=True)
            load = get_load_client_app_fn(default_app_ref="", app_path=None, multi_app=True)
            self._apps = {fab.hash_str: load(run.fab_id, run.fab_version, fab.hash_str)}
        return self._apps[fab.hash_str]
