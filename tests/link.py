"""Flower's real grid, API handlers and SQL state in one process, with no socket.

Time is simulated: it passes when the server sleeps or calls, and then the nodes act.
"""

import heapq
import itertools
from functools import partial
from types import SimpleNamespace

import httpx
from flwr.app import Error, Message
from flwr.app.message import remove_content_from_message
from flwr.common.constant import NOOP_ACCOUNT_NAME, NOOP_FLWR_AID, SUPERLINK_NODE_ID, ErrorCode
from flwr.common.serde import message_to_proto
from flwr.proto import fleet_pb2, message_pb2
from flwr.proto.node_pb2 import Node
from flwr.server.superlink.linkstate import LinkStateFactory
from flwr.supercore.constant import NOOP_FEDERATION_ID, TaskType
from flwr.supercore.inflatable.inflatable_object import (
    get_all_nested_objects,
    get_object_tree,
    iterate_object_tree,
)
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents
from flwr.supercore.object_store import ObjectStoreFactory
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.federation import NoOpFederationManager
from flwr.superlink.grid import HttpGrid
from flwr.superlink.servicer.fleet import fleet_handlers
from flwr.superlink.servicer.runtime import runtime_handlers

CALL = 0.02  # seconds that a call to the SuperLink takes


def sql_state(database):
    objects = ObjectStoreFactory(str(database))
    return LinkStateFactory(str(database), NoOpFederationManager(), objects).state()


class Clock:
    def __init__(self):
        self.now, self._due, self._order = 0.0, [], itertools.count()

    def monotonic(self):
        return self.now

    def after(self, delay, act):
        heapq.heappush(self._due, (self.now + delay, next(self._order), act))

    def sleep(self, seconds):
        self.now += seconds and max(seconds, 0.5)  # fewer polls, which are slow
        while self._due and self._due[0][0] <= self.now:
            heapq.heappop(self._due)[2]()


class Link:
    """`door` has the two handlers that take what nodes push: Flower's own, or our gate."""

    def __init__(self, state, patch, door=fleet_handlers):
        self.state = state
        if hasattr(door, "objects"):
            patch.setattr(state, "_object_store", door.objects)
        with state.session() as session:  # quicker than a new database
            for table in reversed(state.get_metadata().sorted_tables):
                session.execute(table.delete())
        state.object_store.clear()
        self.door, self.clock, self.nodes, self._has_mail = door, Clock(), {}, False
        self.run_id = self.state.create_run(
            "", "", "", {}, NOOP_FEDERATION_ID, None, NOOP_FLWR_AID, TaskType.SERVER_APP
        )
        (run,) = self.state.get_run_info(run_ids=[self.run_id])
        # A real ServerApp renews its claim every half minute.
        patch.setattr("flwr.supercore.corestate.sql_corestate.HEARTBEAT_DEFAULT_INTERVAL", 3600)
        self.state.claim_task(run.primary_task_id)
        self.state.activate_task(run.primary_task_id)
        identity = {"run": self.run_id, "task": run.primary_task_id, "node": SUPERLINK_NODE_ID}
        for name, value in identity.items():
            patch.setattr(TaskIdentity, f"_{name}_id", value)
        for module in ("flower.exchange", "flower_internals.downloads"):
            patch.setattr(f"strategies.{module}.time", self.clock)
        self.grid = HttpGrid(token="unused")
        self.grid.set_run(run)
        calls = {
            "GetNodes": runtime_handlers.get_nodes,
            "PushMessages": runtime_handlers.push_messages,
            "PushObject": runtime_handlers.push_object,
            "PullMessages": self._pull_messages,
            "PullObject": runtime_handlers.pull_object,
            "ConfirmMessageReceived": runtime_handlers.confirm_message_received,
        }
        self.grid._client = SimpleNamespace(**{n: partial(self._call, c) for n, c in calls.items()})

    def connect(self, behave, key=None):
        """`behave(node, request)` is called for each message that the new node gets."""
        key = key or f"key {len(self.nodes)}".encode()
        id_ = self.state.create_node(NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, key, 0)
        self.state.activate_node(id_, 600)
        self.nodes[id_] = SuperNode(self, id_, behave)
        return id_

    def _call(self, handler, request):
        self.clock.now += CALL
        self._has_mail |= handler is runtime_handlers.push_messages
        try:
            return handler(request, self.state, SimpleNamespace(run_id=self.run_id))
        except Exception as error:
            raise httpx.HTTPStatusError(
                "500", request=None, response=httpx.Response(500)
            ) from error

    def _pull_messages(self, *arguments):
        for node in list(self.nodes.values()) * self._has_mail:
            node.work()
        self._has_mail = False
        self.clock.sleep(0)
        return runtime_handlers.pull_messages(*arguments)


class SuperNode:
    def __init__(self, link, id_, behave):
        self.link, self.id, self._behave = link, id_, behave

    def work(self):
        state = self.link.state
        asking = fleet_pb2.PullMessagesRequest(node=Node(node_id=self.id))
        for tree in fleet_handlers.pull_messages(
            asking, state, state.object_store
        ).message_object_trees:
            ids = [piece.object_id for piece in iterate_object_tree(tree)]
            contents = {id_: state.get_object(self.link.run_id, id_) for id_ in ids}
            state.object_store.delete(tree.object_id)
            request = inflate_object_from_contents(tree.object_id, contents)
            request.metadata.__dict__["_message_id"] = tree.object_id
            self._behave(self, request)

    def send(self, reply, envelope=None, tree=None, contents=None, pause=0.0):
        """As a SuperNode does, unless other `envelope` fields, `tree` or `contents` are given."""
        tree = tree or get_object_tree(reply)
        objects = get_all_nested_objects(reply)
        contents = contents or {id_: piece.deflate() for id_, piece in objects.items()}
        outside = message_to_proto(remove_content_from_message(reply))
        for name, value in {"message_id": tree.object_id, **(envelope or {})}.items():
            setattr(outside.metadata, name, value)
        node = Node(node_id=self.id)
        request = fleet_pb2.PushMessagesRequest(
            node=node, messages_list=[outside], message_object_trees=[tree]
        )
        try:
            taken = self.link.door.push_messages(request, self.link.state)
        except ValueError:
            return  # a 500, which the SuperNode logs
        wanted = [id_ for id_ in contents if id_ in taken.objects_to_push]
        for number, id_ in enumerate(wanted, 1):
            piece = message_pb2.PushObjectRequest(
                node=node,
                run_id=self.link.run_id,
                session_id=taken.session_id,
                object_id=id_,
                object_content=contents[id_],
            )
            self.link.clock.after(
                number * pause, partial(self.link.door.push_object, piece, self.link.state)
            )
        if not pause:
            self.link.clock.sleep(0)


def running(app, context):
    """The behaviour of a node that runs this ClientApp."""

    def behave(node, request):
        try:
            reply = app(request, context)
        except Exception as error:
            failure = Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, str(error))
            reply = Message(failure, reply_to=request)
        node.send(reply)

    return behave
