"""What a deployment costs: python -m benchmarks.deployment round | large | nodes | memory | kills

`round` takes the `floa` commands to compare, such as that of an earlier release, and `large` the
checkouts.
"""

import argparse
import logging
import random
import re
import signal
import subprocess
import time
from collections import defaultdict
from pathlib import Path

import psutil

from benchmarks.federation import Federation, federation

_WARM_UP, _MEASURED = 1, 4


def round_cost(floa: str) -> None:
    """Three devices, the auditor and the default model. CPU time is the whole machine's."""
    with federation(f"num-devices=3 num-server-rounds={_WARM_UP + _MEASURED + 1}", floa) as own:
        own.start(*own.names)
        own.await_round(_WARM_UP)
        began, used = time.monotonic(), _cpu_seconds()
        most = 0
        while len(own.rounds()) < _WARM_UP + _MEASURED:
            found = own.measured("device-0", "memory_info")
            most = max(most, sum(each["memory_info"].rss for each in found))
            time.sleep(0.2)
        wall, cpu = time.monotonic() - began, _cpu_seconds() - used
    print(
        f"{floa}: a round takes {wall / _MEASURED:.1f} s and {cpu / _MEASURED:.1f} CPU-seconds; "
        f"a device holds up to {most / 1e6:.0f} MB"
    )


def _cpu_seconds() -> float:
    machine, own = psutil.cpu_times(), psutil.Process().cpu_times()
    return float(machine.user + machine.system + machine.softirq - own.user - own.system)


def many_nodes(count: int, settings: str, rounds: int, checkout: Path | None = None) -> None:
    """The server, the auditor, nginx and the SuperLink are real, and the devices stand-ins."""
    from benchmarks.stand_ins import stand_ins

    logging.getLogger("flwr").setLevel(logging.ERROR)
    # One round more, so that every process is still there when the last is measured.
    given = f"num-devices={count} num-server-rounds={rounds + 1} quorum={count} round-timeout=3600"
    with federation(f"{given} {settings}", checkout=checkout) as own:
        own.start("server", "auditor-0")
        while not (found := re.search(r"([\d,]+) parameters", _log(own, "server"))):
            own.require_server()
            time.sleep(1)
        with stand_ins(sorted(own.folder.glob("device-*/")), int(found[1].replace(",", ""))):
            parts = _parts(own)
            for round_ in range(rounds):
                before = {name: _cpu_of(part) for name, part in parts.items()}
                own.await_round(round_ + 1)
                line = own.rounds()[round_]
                used = (
                    f"{name} {_cpu_of(part) - before[name]:.1f}" for name, part in parts.items()
                )
                print(
                    f"{line['admitted']} of {count} admitted in {line['seconds']:.1f} s; "
                    f"{line['skipped'] or 'the model moved'}; CPU-seconds: {', '.join(used)}",
                    flush=True,
                )
            peaks = (f"{name} {_peak_of(part) / 1e9:.2f} GB" for name, part in parts.items())
            print(f"{checkout or 'installed'}, {settings}; peaks: {', '.join(peaks)}", flush=True)


def _log(own: Federation, name: str) -> str:
    return (own.folder / f"{name}.log").read_text()


def _parts(own: Federation) -> dict[str, psutil.Process]:
    """The processes that handle updates, by name."""
    marks = {
        "server": "flwr-serverapp",
        "SuperLink": ".superlink",
        "nginx": "nginx: worker",
        "auditor": ".supernode",
    }
    found = [*own.processes("server"), *own.processes("auditor-0")]
    commands = {each: " ".join(each.as_dict(["cmdline"])["cmdline"] or ()) for each in found}
    parts = {
        name: next(
            each for each, text in commands.items() if mark in text and "guardian" not in text
        )
        for name, mark in marks.items()
    }
    return parts | {"stand-ins": psutil.Process()}


def _cpu_of(process: psutil.Process) -> float:
    return float(sum(process.cpu_times()[:2]))


def _peak_of(process: psutil.Process) -> int:
    """The most resident memory that it has had, as Linux records it."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def kills(rounds: int) -> None:
    """About every twelfth round one party gets SIGKILL or SIGTERM, and is started again.

    `device-0` is spared, so that what one process gathers over the whole run shows.
    """
    draws, struck = random.Random(0), defaultdict[str, int](int)
    with federation(f"num-devices=3 num-server-rounds={rounds} strategy=fl-oa-cone") as own:
        own.start(*own.names)
        due, reported = draws.randint(5, 19), 0
        while (done := len(own.rounds())) < rounds:
            if own.running["server"].poll() is not None:  # as systemd would
                struck["failed runs"] += 1
                own.start("server")
            if done >= reported + rounds // 10:
                print(f"round {(reported := done)}: {_levels(own)}", flush=True)
            elif done >= due:
                time.sleep(draws.random() * 2)
                name = draws.choice([name for name in own.names if name != "device-0"])
                own.running[name].send_signal(draws.choice([signal.SIGKILL, signal.SIGTERM]))
                own.running[name].wait()
                time.sleep(1)
                own.start(name)
                due, struck[name] = done + draws.randint(5, 19), struck[name] + 1
            time.sleep(0.2)
        own.running["server"].wait()
        lines = own.rounds()
        skipped = sum(bool(line["skipped"]) for line in lines)
        print(
            f"{dict(struck)}; {skipped} skipped; accuracy {lines[-1]['accuracy']:.1f}", flush=True
        )
        subprocess.run([own.floa, "verify", own.folder / "server/run"], check=True)


def _levels(own: Federation) -> str:
    """Disk space leaves out the logs."""
    parts = []
    for name in ("server", "auditor-0", "device-0"):
        found = list(own.measured(name, "memory_info", "num_fds"))
        memory = sum(each["memory_info"].rss for each in found)
        files = sum(each["num_fds"] or 0 for each in found)
        listed = ["du", "-sb", "--exclude=*.log*", "--exclude=*.jsonl", f"{own.folder}/{name}"]
        disk = int(subprocess.run(listed, capture_output=True).stdout.split()[0])
        parts.append(f"{name} {memory / 1e6:.0f} MB, {files} files, {disk / 1e6:.1f} MB on disk")
    return "; ".join(parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["round", "large", "nodes", "memory", "kills"])
    parser.add_argument("names", nargs="*", help="commands, checkouts, or strategies for memory")
    parser.add_argument("--count", type=int, help="of nodes or rounds: 200, or 20 for large")
    given = parser.parse_args()
    count = given.count or (20 if given.what == "large" else 200)
    if given.what == "round":
        for floa in given.names or ["floa"]:
            round_cost(floa)
    elif given.what == "large":
        for checkout in map(Path, given.names or ["."]):
            many_nodes(count, "strategy=fl-oa model=resnet18", rounds=2, checkout=checkout)
    elif given.what == "nodes":
        many_nodes(count, "strategy=fl-oa", rounds=3)
    elif given.what == "memory":
        for strategy in given.names or ["fl-oa", "median"]:
            many_nodes(count, f"strategy={strategy} model=resnet18", rounds=1)
    else:
        kills(count)


if __name__ == "__main__":
    main()
