"""Build the experiment that the settings describe. All bad input is found here, before training."""

import torch

from floa_app.assembly.capacity import require_room_for_batches
from floa_app.assembly.defence import build_optimizer, build_trainer, check_defence, rule_maker
from floa_app.assembly.plugins import make_own_code_importable
from floa_app.assembly.problem import Problem, load_problem
from floa_app.assembly.threats import build_threats
from floa_app.data.split import Split, SplitPlan
from floa_app.errors import InputError, blame
from floa_app.parties.experiment import Experiment
from floa_app.parties.threats import Threats
from floa_app.settings.model import Settings
from floa_app.training.allocator import keep_freed_memory
from floa_app.training.learner import Learner
from floa_app.training.network import seeded
from strategies.sampling import round_size


def assemble(settings: Settings, split: Split | None = None) -> Experiment:
    """Nodes pass the `split` that the server made, and have set up their imports themselves."""
    keep_freed_memory()
    if split is None:
        make_own_code_importable(settings.include)
    threats = build_threats(settings)
    check_defence(settings, threats)  # before the data, which may be slow
    device = accelerator(settings.accelerator)
    if split is not None:
        return experiment_for(settings, load_problem(settings, device), split, threats)
    updates = round_size(settings.num_devices, settings.fraction_train)
    return assemble_on(settings, load_problem(settings, device, updates), threats)


def assemble_on(settings: Settings, problem: Problem, threats: Threats) -> Experiment:
    plan = SplitPlan(
        settings.num_devices,
        settings.partition,
        settings.concentration,
        settings.root,
        settings.root_size * settings.num_auditors,
        settings.validation_fraction,
    )
    experiment = experiment_for(
        settings, problem, plan.split(problem.data.train.targets, settings.seed), threats
    )
    _check(settings, experiment)
    return experiment


def experiment_for(
    settings: Settings, problem: Problem, split: Split, threats: Threats
) -> Experiment:
    rows = max(map(len, [split.root, *split.devices]))
    with seeded(0, problem.network.initial.weights.device):
        require_room_for_batches(problem.network, problem.recipe, problem.data.sample(2)[0], rows)
    make_rule = rule_maker(settings, threats)
    return Experiment(
        seed=settings.seed,
        data=problem.data,
        split=split,
        learner=Learner(
            problem.network,
            problem.data.train,
            problem.recipe,
            build_trainer(settings, make_rule()),
        ),
        make_rule=make_rule,
        threats=threats,
        fraction_train=settings.fraction_train,
        server_learning_rate=settings.server_learning_rate,
        server_optimizer=build_optimizer(settings),
        upload=settings.upload,
        metrics=problem.metrics,
        quorum=settings.quorum,
        observe=settings.observe,
        auditors=settings.num_auditors,
        liars=settings.lying_auditors,
    )


def _check(settings: Settings, experiment: Experiment) -> None:
    experiment.check_attacks()
    with blame(f"strategy {settings.strategy}"):
        experiment.make_rule().check_layout(experiment.initial_model.layout)
    if settings.quorum > (size := round_size(settings.num_devices, settings.fraction_train)):
        raise InputError(f"quorum is {settings.quorum}, but a round has {size} devices")
    if settings.lying_auditors > settings.num_auditors:
        raise InputError("lying-auditors is above num-auditors")
    if len(experiment.split.root) < settings.num_auditors:
        raise InputError(f"the root set is empty for some of the {settings.num_auditors} auditors")


def accelerator(choice: str) -> torch.device:
    if choice == "cpu" or (choice == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise InputError("accelerator = 'cuda', but PyTorch finds no GPU")
    # Else cuDNN may sum in another order each time, and a resumed run would not be the same.
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
    return torch.device("cuda", torch.cuda.current_device())
