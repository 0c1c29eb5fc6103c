"""Every CUDA path without a GPU: on marked tensors, each must give what the CPU gives."""

import shlex
from pathlib import Path

import pytest
import torch
from helpers import assert_close, command
from marked_cuda import CUDA, marked_cuda
from records import patients, saved

from benchmarks.gpu_checks import ON_ANY_DATA
from floa_app.assembly.experiment import assemble
from floa_app.settings.model import validate
from floa_app.training.trainers import TRAINERS
from strategies.rules import RULES, STEPS
from strategies.server_optimizers import OPTIMIZERS

SMALL = "hidden-size=4 num-devices=7 fraction-train=1 local-steps=1 batch-size=8 root-size=30"
DETECTOR = Path(__file__).parent / "release/v1/detector.safetensors"
TABLE = f"dataset={DETECTOR.with_name('visits.csv')} label=outcome"
OPTIONS = {
    "deepsa": f"{TABLE} detector={DETECTOR}",
    "fldetector": "strategy-options=window=1 num-server-rounds=4",
    "clipped-fine-tuning": "'strategy-options=every=1 steps=2'",
    "smartfl": "strategy-options=steps=2",
    "geometric-median": "strategy-options=iterations=3",
    "sleeper": "attack-options=wake=1",
    "sleeper-on-off": "attack-options=wake=1",
}
CASES = [
    *(f"strategy={name} {OPTIONS.get(name, '')}" for name in RULES),
    *(f"strategy={name}+median" for name in STEPS),
    *(f"attack={name} strategy=fltrust {OPTIONS.get(name, '')}" for name in ON_ANY_DATA),
    *(f"trainer={name} device-momentum=0.5 strategy=fedavg" for name in TRAINERS),
    *(f"server-optimizer={name} strategy=fedavg" for name in OPTIMIZERS),
    "upload=int8 num-auditors=3 lying-auditors=1",
    "upload=bfloat16 observe=true validation-fraction=0.1",
    "strategy=arc+fl-oa-cone root=two-class",
    "model=cnn augment=true clip-norm=1 weight-decay=0.01 local-epochs=1 batch-size=200",
    "strategy=fl-oa-cone cleanse=true cleanse-steps=3",
    "strategy=fl-oa-cone strategy-options=bar=0.7",
    "strategy=fl-oa-cone private=true hidden-size=48",
    *(
        f"dataset=clinics.csv site-column=clinic {more}"
        for more in (
            "model=tabular",
            "model=linear",
            "model=mlp",
            "label=age,event objective=survival",
        )
    ),
    "task=mine:blobs",
    "task=mine:blobs strategy=krum",
    "task=mine:line strategy=fl-oa-cone",
    "task=weighted:module strategy=fl-oa-cone",
    "task=weighted:closure",
]
WEIGHTED = """
import torch
from floa_app import Task

def task(loss):
    data = torch.utils.data.TensorDataset(torch.randn(200, 3), torch.arange(200) % 2)
    costs = torch.tensor([1.0, 5.0])
    metrics = lambda outputs, targets: {"cost": (outputs.softmax(1) @ costs).mean()}
    return Task(torch.nn.Linear(3, 2), data, data, loss=loss, metrics=metrics)

def module():
    return task(torch.nn.CrossEntropyLoss(torch.tensor([1.0, 3.0])))

def closure():
    weights = torch.tensor([1.0, 3.0])
    return task(lambda outputs, y: torch.nn.functional.cross_entropy(outputs, y, weight=weights))
"""


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.partition(" dataset")[0].strip())
def test_cuda_gives_what_the_cpu_gives(floa, case):
    Path("weighted.py").write_text(WEIGHTED)
    clinics = patients(900)
    saved(clinics.assign(Event=clinics.Pressure > 130), Path("clinics.csv"))
    settings = shlex.split(f"{SMALL} num-server-rounds=2 attack-fraction=0.3 {case}")
    with marked_cuda():
        on_gpu = floa(*settings)
    assert " on cuda" in on_gpu.output
    on_cpu = floa(*settings)
    assert [n["reason"] for n in on_gpu.lines("audit")] == [
        n["reason"] for n in on_cpu.lines("audit")
    ]
    assert_close(on_gpu.weights, on_cpu.weights, 1e-3)


@pytest.mark.parametrize(
    "settings",
    [
        "strategy=fl-oa-cone attack=optimised trainer=feddyn server-optimizer=adam",
        "strategy=foolsgold task=mine:blobs",
    ],
)
def test_a_run_on_cuda_resumes_to_the_same_bytes_with_a_deterministic_cudnn(floa, settings):
    arguments = f"{SMALL} {settings}".split()
    with marked_cuda():
        run, whole = (
            floa(*arguments, "num-server-rounds=1"),
            floa(*arguments, "num-server-rounds=2"),
        )
        floa(f"output-dir={run.folder}", "resume=true", "num-server-rounds=2")
        assert (torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark) == (True, False)
    assert torch.equal(run.weights, whole.weights)


def test_the_bound_is_estimated_on_cuda(floa):
    with marked_cuda():
        done = command("bound", *SMALL.split(), "num-server-rounds=2")
    assert done.exit_code == 0, done.output


def test_state_on_the_gpu_stays_within_an_eighth_of_the_gpus_memory(tmp_path):
    with marked_cuda(memory=8 * 2**20):
        store = assemble(validate({})).make_store(tmp_path)
        for device in range(5):
            half = torch.zeros(2**15, device=CUDA)
            store.save(f"device-{device}", 1, {"correction": half, "momentum": half})
        assert [store.load(f"device-{k}", 1)["momentum"].is_cuda for k in range(5)] == [
            1,
            1,
            1,
            1,
            0,
        ]


@pytest.mark.parametrize(
    "mix",
    [
        lambda gpu, cpu: gpu + cpu,
        lambda gpu, cpu: torch.stack([gpu, cpu]),
        lambda gpu, cpu: cpu[gpu > 0],
        lambda gpu, cpu: gpu.index_select(0, cpu.long()),
        lambda gpu, cpu: cpu.sum().add_(gpu.sum()),
        lambda gpu, cpu: torch.vmap(lambda value: value * cpu)(gpu),
        lambda gpu, cpu: gpu[1:].numpy(),
        lambda gpu, cpu: torch.randn(2, device=CUDA, generator=torch.Generator()),
    ],
    ids=range(8),
)
def test_the_marks_refuse_what_cuda_refuses(mix):
    with marked_cuda():
        gpu, cpu = torch.ones(2, device=CUDA), torch.ones(2)
        assert (gpu[cpu > 0] * cpu.sum()).cpu().numpy().tolist() == [2, 2]
        with pytest.raises((RuntimeError, TypeError), match=r"cuda:0|generator"):
            mix(gpu, cpu)
