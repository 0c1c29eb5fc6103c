"""A client of the SuperLink's Control API, which manages runs and nodes."""

from strategies.flower_internals.hooks import hooking, require

with hooking():
    from flwr.proto import control_pb2 as calls
    from flwr.supercore.control.control_http_client import ControlHttpClient

require(ControlHttpClient, "ListRuns", "StopRun", "ListNodes", "RegisterNode", "UnregisterNode")


class Control:
    """A connection to the SuperLink at `address`, whose certificate `authority` has signed."""

    def __init__(self, address: str, authority: bytes) -> None:
        self._client = ControlHttpClient.from_server_address(address, False, authority, [])
        self.close = self._client.close

    def stop_runs(self) -> None:
        """Stop every run that has not finished."""
        for id_, run in self._client.ListRuns(calls.ListRunsRequest()).run_dict.items():
            if run.status.status != "finished":
                self._client.StopRun(calls.StopRunRequest(run_id=id_))

    def admit_only(self, keys: list[bytes]) -> tuple[list[bytes], list[bytes]]:
        """Register these public keys and no others. Returns those removed, and those added."""
        nodes = self._client.ListNodes(calls.ListNodesRequest()).nodes_info
        registered = {own.public_key: own.node_id for own in nodes if own.status != "unregistered"}
        for key in (removed := list(registered.keys() - keys)):
            self._client.UnregisterNode(calls.UnregisterNodeRequest(node_id=registered[key]))
        for key in (added := [key for key in keys if key not in registered]):
            self._client.RegisterNode(calls.RegisterNodeRequest(public_key=key))
        return removed, added
