"""Every setting, once, with its default, its limits and its help text."""

import re
from collections.abc import Collection, Mapping
from enum import Flag, auto
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from floa_app.settings.benchmarks import canonical_name
from floa_app.settings.lists import list_text, options_text
from floa_app.support.errors import InputError, unknown

Scalar = bool | int | float | str
Model = TypeVar("Model", bound=BaseModel)

FOLLOWING_THE_DATA = ("attack", "strategy", "fraction-train")
"""Settings whose default depends on the data. Their fields have a benchmark's."""
MAY_BE_EMPTY = (*FOLLOWING_THE_DATA, "alpha")
"""Settings that "" leaves unset, since `flwr run` sends a value for every one."""


def _no_booleans(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _truth_as_text(value: object) -> object:
    return str(value) if isinstance(value, bool) else value


def _word(value: object) -> object:
    return value.strip().lower().replace("_", "-") if isinstance(value, str) else value


def _name(value: object) -> object:
    return value if isinstance(value, str) and ":" in value else _word(value)


def _path(value: object) -> object:
    return (
        str(Path(value.strip()).expanduser()) if isinstance(value, str) and value.strip() else value
    )


def _probabilities(value: object) -> str:
    text = ",".join(map(str, value)) if isinstance(value, list) else str(value).strip(" []")
    if not re.fullmatch(r"[\d.eE+\-, ]+", text) or not all(
        0 <= float(p) <= 1 for p in text.split(",")
    ):
        raise ValueError("expected numbers from 0 to 1, separated by commas")
    if re.fullmatch(r"0,\d+", text):
        raise ValueError("write a decimal point, or a list as 0.0,1.0")
    return text


class Trait(Flag):
    """What a setting is to the code that treats all settings alike."""

    AGREED = auto()
    """A deployment's parties must have the same value."""
    MAY_CHANGE = auto()
    """A run may be resumed with another value."""
    NO_PART_OF_A_RESULT = auto()
    SIMULATED = auto()
    """It is not handed on to a deployment."""
    PROBLEM = auto()
    """It shapes the data or the model."""
    LIST = auto()
    """Its value has several items, so in a sweep a list is no axis."""


Int = Annotated[int, BeforeValidator(_no_booleans)]
Float = Annotated[float, BeforeValidator(_no_booleans)]
Name = Annotated[str, BeforeValidator(_name)]
PathText = Annotated[str, BeforeValidator(_path)]
Names = Annotated[str, BeforeValidator(list_text), Trait.LIST]
Options = Annotated[str, BeforeValidator(options_text), Trait.LIST]
_WORD = BeforeValidator(_word)

_AGREED, _MAY_CHANGE = Trait.AGREED, Trait.MAY_CHANGE
_SIMULATED, _PROBLEM = Trait.SIMULATED, Trait.PROBLEM
_INCIDENTAL = Trait.NO_PART_OF_A_RESULT | Trait.MAY_CHANGE


def _setting(default: Scalar | None, text: str, *traits: Trait, **limits: Any) -> Any:
    field = Field(default, description=text, **limits)
    field.metadata += traits
    return field


class Settings(BaseModel):
    """Flower's run config holds only scalars, so "" and 0 stand for "not set"."""

    model_config = ConfigDict(
        alias_generator=lambda name: name.replace("_", "-"),
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        str_strip_whitespace=True,
        coerce_numbers_to_str=True,
        protected_namespaces=(),
    )

    # Data
    dataset: PathText = _setting(
        "digits",
        "A name, a hub id, or the path of a table, an .npz file or a folder of images.",
        _SIMULATED,
        _PROBLEM,
    )
    data_dir: PathText = _setting(
        "",
        "Holds a named data set's files. Without it, the hub is used.",
        _INCIDENTAL,
        _SIMULATED,
        _PROBLEM,
    )
    label: Names = _setting(
        "", "The column to predict; for a regression, several with commas between.", _PROBLEM
    )
    test_dataset: PathText = _setting(
        "", "Data to test on. Without it, a fifth is set aside.", _SIMULATED, _PROBLEM
    )
    site_column: Names = _setting(
        "", "A device for each value of this column of the table.", _SIMULATED, _PROBLEM
    )
    group_column: Names = _setting(
        "",
        "Rows with the same value in it, such as one patient's, stay on one side of every split.",
        _SIMULATED,
        _PROBLEM,
    )
    sites: PathText = _setting(
        "",
        "A folder with a file or a sub-folder for each device, in place of `dataset`.",
        _SIMULATED,
        _PROBLEM,
    )
    test_sites: Names = _setting(
        "", "Sites that never train, and are the test set.", _SIMULATED, _PROBLEM
    )
    root_dataset: PathText = _setting(
        "",
        "The auditor's own file or folder, in place of `root` and `root-size`.",
        _SIMULATED,
        _PROBLEM,
    )
    objective: Annotated[Literal["auto", "classification", "regression", "next-word"], _WORD] = (
        _setting(
            "auto",
            "`classification`, `regression`, `next-word`, or `auto` to tell from a table's label.",
            _PROBLEM,
        )
    )
    positive_class: Annotated[str, BeforeValidator(_truth_as_text)] = _setting(
        "", "Of two classes, the one that the figures speak of. By default the rarer."
    )
    text_column: Names = _setting(
        "", "A table's column of texts, which is then the only input.", _PROBLEM
    )
    categorical_columns: Names = _setting(
        "", "Columns of numbers that are categories, with commas between.", _PROBLEM
    )
    ignore_columns: Names = _setting("", "Columns to leave out, with commas between.", _PROBLEM)
    keep_columns: Names = _setting(
        "",
        "Columns that are inputs though they look like names or row numbers.",
        _SIMULATED,
        _PROBLEM,
    )
    decimal: Literal["", ".", ","] = _setting(
        "", "A table's decimal mark, if its cells leave doubt.", _PROBLEM
    )
    date_order: Annotated[Literal["", "day-first", "month-first"], _WORD] = _setting(
        "",
        "`day-first` or `month-first`, if dates such as 01/02/2024 leave doubt.",
        _SIMULATED,
        _PROBLEM,
    )
    not_missing: Names = _setting(
        "", "Words such as `NA` that are categories, and no missing values.", _SIMULATED, _PROBLEM
    )
    image_size: Int = _setting(
        0, "Crop and scale images to this side; 0 keeps them.", _PROBLEM, ge=0, le=4096
    )
    validation_fraction: Float = _setting(
        0.0, "The share of the training data that is set aside for validation.", ge=0, lt=1
    )
    partition: Annotated[Literal["iid", "dirichlet", "two-class"], _WORD] = _setting(
        "iid", "How examples are dealt to devices: `iid`, `dirichlet` or `two-class`."
    )
    concentration: Float = _setting(0.5, "Of the Dirichlet split. Smaller is more skewed.", gt=0)
    root: Annotated[Literal["partition", "iid", "two-class", "all-class"], _WORD] = _setting(
        "iid", "The auditor's data: `iid`, `partition`, `two-class` or `all-class`."
    )
    root_size: Int = _setting(100, "Root examples, unless the split decides their number.", ge=1)

    # Model
    task: str = _setting("", "`module:factory` for your own model and data.", _AGREED, _PROBLEM)
    task_options: Options = _setting("", "`key=value` pairs for the task's factory.", _PROBLEM)
    model: Name = _setting(
        "mlp",
        "`mlp`, `cnn`, `resnet18`, `resnet50`, `hf:NAME`, `timm:NAME` or `module:factory`.",
        _AGREED,
        _PROBLEM,
    )
    model_options: Options = _setting(
        "", "`key=value` pairs for the model's factory.", _AGREED, _PROBLEM
    )
    lora_rank: Int = _setting(
        0,
        "Of a pretrained model's adapter; with 0 a head alone is trained.",
        _PROBLEM,
        ge=0,
        le=1024,
    )
    hidden_size: Int = _setting(64, "Hidden units of the MLP.", _AGREED, _PROBLEM, ge=1, le=1 << 20)
    initial_model: PathText = _setting(
        "", "A safetensors file, or a run's folder, to start from.", _PROBLEM
    )
    include: Names = _setting(
        "", "Your own Python files and folders, separated by commas.", _INCIDENTAL
    )

    # Federation
    num_devices: Int = _setting(
        20, "Simulated devices, unless the data has sites.", ge=1, le=1_000_000
    )
    fraction_train: Float = _setting(
        0.5, "The share of devices in each round; 1 on your own sites.", gt=0, le=1
    )
    num_server_rounds: Int = _setting(60, "Rounds.", _MAY_CHANGE, ge=1)
    evaluate_every: Int = _setting(
        1, "Rounds between evaluations. The last is always one.", _MAY_CHANGE, ge=1
    )
    evaluate_from: Int = _setting(
        1, "Earlier rounds are not evaluated, which speeds up a small model.", _MAY_CHANGE, ge=1
    )
    server_learning_rate: Float = _setting(
        1.0, "μ, the factor on the aggregated step.", gt=0, le=1e6
    )
    server_optimizer: Annotated[Literal["sgd", "momentum", "adam", "yogi"], _WORD] = _setting(
        "sgd", "What the server does with that step first: `sgd`, `momentum`, `adam` or `yogi`."
    )
    server_optimizer_options: Options = _setting("", "`key=value` pairs for that optimiser.")
    upload: Annotated[Literal["float32", "bfloat16", "int8"], _WORD] = _setting(
        "float32", "How updates travel: `float32`, `bfloat16` or `int8`.", _AGREED
    )
    round_timeout: Float = _setting(
        3600.0, "Seconds to wait for a node's reply on Flower.", _MAY_CHANGE, gt=0
    )
    quorum: Int = _setting(
        1, "A round with fewer admitted updates leaves the model as it is.", _MAY_CHANGE, ge=1
    )

    # Local training
    trainer: Name = _setting(
        "", "A trainer's name, or `module:name`. By default the strategy's.", _AGREED
    )
    trainer_options: Options = _setting("", "`key=value` pairs for the trainer.", _AGREED)
    local_steps: Int = _setting(
        5,
        "E, the batches that a device trains on in a round; a million at most.",
        _AGREED,
        ge=1,
        le=1_000_000,
    )
    local_epochs: Int = _setting(
        0,
        "If above 0, passes over the data in place of steps; a million at most.",
        _AGREED,
        ge=0,
        le=1_000_000,
    )
    batch_size: Int = _setting(50, "Examples in a batch.", _AGREED, ge=1)
    learning_rate: Float = _setting(0.1, "η, the devices' learning rate.", _AGREED, gt=0, le=1e6)
    learning_rate_decay: Float = _setting(
        1.0, "The factor on η after each round.", _AGREED, gt=0, le=1
    )
    weight_decay: Float = _setting(
        0.0, "Adds this times the weights to each gradient.", _AGREED, ge=0
    )
    clip_norm: Float = _setting(0.0, "If above 0, the largest norm of a gradient.", _AGREED, ge=0)
    augment: bool = _setting(False, "Flip and crop training images at random.", _AGREED, _PROBLEM)
    precision: Annotated[Literal["float32", "bfloat16"], _WORD] = _setting(
        "float32",
        "Of the products in training. `bfloat16` is for hardware that has it, and slow on other.",
        _PROBLEM,
    )
    device_momentum: Float = _setting(
        0.0, "If above 0, devices send a running mean of their updates.", _AGREED, ge=0, lt=1
    )
    alpha: Float | None = _setting(
        None,
        "α: the proximal term is (w − W)/α. By default the trainer's: 1, or 10 for `fedspeed`. "
        "The paper has 0.1.",
        _AGREED,
        gt=0,
    )
    beta: Float = _setting(
        0.1, "β, the weight of the gradient after the ascent step.", _AGREED, ge=0, le=1
    )

    # Defence
    strategy: Name = _setting(
        "fl-oa",
        "A rule's name or `module:name`, after any steps: `nnm+median`; `fl-oa-cone` on own data.",
        _AGREED,
    )
    strategy_options: Options = _setting("", "`key=value` pairs for the rule.", _AGREED)
    kappa: Float = _setting(
        0.3, "κ, the share of coordinates that FL-OA audits.", _AGREED, gt=0, le=1
    )
    cleanse: bool = _setting(
        False,
        "The auditor filters each step, searches the model for backdoors and unlearns them.",
        _MAY_CHANGE,
    )
    observe: bool = _setting(
        False, "Log the strategy's scores, but average all updates.", _MAY_CHANGE
    )
    num_auditors: Int = _setting(1, "Auditors, each with root data of its own.", ge=1, le=15)
    detector: PathText = _setting("", "A saved detector for `deepsa`. Without it, one is trained.")
    assumed_attackers: Int = _setting(
        -1,
        "The f of rules such as Krum. -1 takes a round's mean attackers, lowered to what the "
        "rule allows for the updates admitted.",
        ge=-1,
    )

    # Privacy
    private: bool = _setting(
        False,
        "Mask each update. The auditor can still rebuild a small site's rows, "
        "and the server root examples.",
        _AGREED,
    )
    fewest_contributors: Int = _setting(
        3,
        "With `private`: this party refuses a step that fewer devices carry.",
        _MAY_CHANGE,
        ge=3,
        le=4096,
    )
    privacy_epsilon: Float = _setting(
        0.0,
        "If above 0, each device's budget of differential privacy for one example, over the run.",
        _AGREED,
        ge=0,
        le=100,
    )
    privacy_delta: Float = _setting(1e-5, "The δ of that budget.", _AGREED, ge=1e-12, lt=1)
    privacy_clip: Float = _setting(
        1.0, "With that budget, the largest norm of one example's gradient.", _AGREED, gt=0
    )

    # Attack
    attack: Name = _setting(
        "sign-flip", "An attack's name or `module:name`; `none` on own data.", _SIMULATED
    )
    attack_options: Options = _setting("", "`key=value` pairs for the attack.", _SIMULATED)
    attack_fraction: Float = _setting(0.5, "The share of devices that attack.", ge=0, le=1)
    attack_sites: Names = _setting(
        "", "The names of those that attack, in place of `attack-fraction`.", _SIMULATED
    )
    attack_start: Int = _setting(1, "The first round in which they strike.", ge=1)
    attack_every: Int = _setting(1, "They strike once in this many rounds.", ge=1)
    attack_probability: Float = _setting(
        1.0, "The chance that an attacker strikes in such a round.", ge=0, le=1
    )
    lying_auditors: Int = _setting(
        0, "Simulated auditors that side with the attackers.", _SIMULATED, ge=0
    )
    fault: Name = _setting("none", "A fault such as `unreliable-1`, beside the attack.", _SIMULATED)
    fault_options: Options = _setting("", "`key=value` pairs for that fault.", _SIMULATED)
    fault_fraction: Float = _setting(
        1.0, "The share of devices that can have that fault.", ge=0, le=1
    )
    unreliable_probability: Annotated[str, BeforeValidator(_probabilities), Trait.LIST] = _setting(
        "0.2", "The chance of a fault in a round, or a list such as `0.1,0.4` for equal groups."
    )

    # Running
    engine: Annotated[Literal["local", "flower"], _WORD] = _setting(
        "local", "`local` (one process) or `flower`. `flwr run` defaults to `flower`.", _INCIDENTAL
    )
    accelerator: Annotated[Literal["auto", "cpu", "cuda"], _WORD] = _setting(
        "auto", "`cpu`, `cuda`, or `auto` for CUDA where there is a GPU.", _INCIDENTAL
    )
    num_supernodes: Int = _setting(
        0,
        "Flower nodes that `floa run` starts, the auditor among them; 0 suits the hardware.",
        _INCIDENTAL,
        ge=0,
        le=1_000_001,
    )
    ray_address: str = _setting(
        "", "`host:port` of a Ray cluster for `floa run` to use.", _INCIDENTAL
    )
    seed: Int = _setting(
        0, "Fixes the split, the model, the attackers and every draw.", _AGREED, ge=0, lt=2**32
    )
    output_dir: PathText = _setting(
        "", "The run's folder. By default a new one in `runs/`.", _INCIDENTAL, _SIMULATED
    )
    checkpoint_every: Int = _setting(
        10, "Rounds between checkpoints; 0 for none.", _INCIDENTAL, ge=0
    )
    keep_checkpoints: Int = _setting(3, "How many of them to keep.", _INCIDENTAL, ge=1)
    resume: bool = _setting(
        False,
        "Go on from the last checkpoint in `output-dir`, if there is one.",
        _INCIDENTAL,
        _SIMULATED,
    )
    resume_from: Int = _setting(
        0, "Go back to this round's checkpoint, and on from there.", _INCIDENTAL, _SIMULATED, ge=0
    )

    @property
    def has_sites(self) -> bool:
        return bool(self.sites or self.site_column)

    @property
    def has_own_data(self) -> bool:
        """Whether the run trains on anything but a benchmark that `floa list` names."""
        return bool(self.task or self.sites) or not canonical_name(self.dataset)

    @property
    def is_confidential(self) -> bool:
        """Whether any of the run's data is the user's own, and so what it stores is private."""
        return self.has_own_data or bool(self.test_dataset or self.root_dataset)

    def as_config(self) -> dict[str, Scalar]:
        """Every setting, as a file or Flower's run config holds it."""
        values = self.model_dump(by_alias=True)
        return {key: "" if value is None else value for key, value in values.items()}

    def given(self) -> dict[str, Scalar]:
        """The settings that were given, and not left to their defaults."""
        keys = set(map(canonical_key, self.model_fields_set))
        return {key: value for key, value in self.as_config().items() if key in keys}

    def changed(self, **values: Scalar) -> "Settings":
        """A checked copy with these values. The others stay, whether they were given or not."""
        changes = {canonical_key(key): value for key, value in values.items()}
        checked = validate(self.as_config() | changes)
        return Settings.model_construct(self.model_fields_set | values.keys(), **dict(checked))


def keys_of(trait: Trait) -> set[str]:
    """The settings that have the trait."""
    return {
        str(field.alias)
        for field in Settings.model_fields.values()
        if any(isinstance(own, Trait) and trait in own for own in field.metadata)
    }


def names_of(trait: Trait) -> set[str]:
    """The same as attributes of `Settings`."""
    return {key.replace("-", "_") for key in keys_of(trait)}


def canonical_key(key: str) -> str:
    return key.strip().lower().replace("_", "-")


def validate(values: Mapping[str, Any], deployed: bool = False) -> Settings:
    """Checked settings, in which those that are unset have the defaults that suit the data.

    `deployed` says that the devices are real sites, whatever the data set looks like.
    """
    given = {k: v for k, v in values.items() if k not in MAY_BE_EMPTY or str(v).strip()}
    settings = validate_as(Settings, given, "setting")
    if not settings.has_own_data:
        return settings
    is_attacked = any(key.startswith("attack") for key in given)
    defaults = {
        "attack": settings.attack if is_attacked else "none",
        "strategy": "fl-oa-cone",
        "fraction_train": 1.0 if settings.has_sites or deployed else settings.fraction_train,
    }
    unset = {k: v for k, v in defaults.items() if k not in settings.model_fields_set}
    return Settings.model_construct(settings.model_fields_set, **dict(settings) | unset)


def flower_defaults() -> dict[str, Scalar]:
    """What `pyproject.toml` lists, and `flwr run` sends for a setting that was not given."""
    return Settings().as_config() | dict.fromkeys(MAY_BE_EMPTY, "") | {"engine": "flower"}


def from_run_config(config: Mapping[str, Scalar], overridden: Collection[str]) -> Settings:
    """Settings from Flower. One counts as given if it was overridden or its default was edited."""
    usual = flower_defaults()
    given = {k: v for k, v in config.items() if k in overridden or v != usual.get(k)}
    return validate({"engine": usual["engine"]} | given)


def validate_as(model: type[Model], values: Mapping[str, Any], kind: str) -> Model:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        known = [field.alias or name for name, field in model.model_fields.items()]
        problems = [_explain(problem, known, kind) for problem in error.errors()]
        raise InputError("; ".join(problems)) from None


def _explain(problem: Any, known: list[str], kind: str) -> str:
    key = str(problem["loc"][0])
    if problem["type"] == "extra_forbidden":
        return str(unknown(kind, key, known))
    if problem["type"] == "missing":
        return f"the {kind} {key} is required"
    if problem["type"] == "literal_error":
        choices = problem["ctx"]["expected"].split("'")[1::2]
        if choices:
            return str(unknown(key, str(problem["input"]), choices))
    cause = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    return f"{key} = {problem['input']!r}: {cause}"
