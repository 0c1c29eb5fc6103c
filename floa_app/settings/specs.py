"""Every setting, once, with its default, its limits and its help text.

The settings fall into five frozen specs. One that is unset is None there, and one that names
code or data may hold the object itself.
"""

from pathlib import Path
from typing import Annotated, Literal

from floa_app.settings.benchmarks import canonical_name
from floa_app.settings.fields import (
    AS_PATH,
    AS_PROBABILITIES,
    AS_TEXT,
    AS_WORD,
    Code,
    Float,
    Int,
    Names,
    OptionalData,
    OptionalFloat,
    OptionalInt,
    OptionalPath,
    Options,
    Spec,
    Trait,
    optional,
    setting,
)
from floa_app.settings.given import Given, Source
from floa_app.settings.options import parse_options

AT_THE_SITES = "at-the-sites"
"""The `dataset` of a federation that has only a label, and learns the rest by a survey."""

_AGREED, _MAY_CHANGE = Trait.AGREED, Trait.MAY_CHANGE
_SIMULATED, _PROBLEM = Trait.SIMULATED, Trait.PROBLEM
_INCIDENTAL = Trait.NO_PART_OF_A_RESULT | Trait.MAY_CHANGE


class DataSpec(Spec):
    """Which examples there are, how they are read, and how they are dealt out."""

    dataset: Annotated[str | Given, AS_PATH] = setting(
        "digits",
        "A name, a hub id, or the path of a table, an .npz file or a folder of images.",
        _SIMULATED,
        _PROBLEM,
    )
    data_dir: OptionalPath = optional(
        "",
        "Holds a named data set's files. Without it, the hub is used.",
        _INCIDENTAL,
        _SIMULATED,
        _PROBLEM,
    )
    label: Names = setting(
        "",
        "The column to predict. A regression may have several, and `survival` the time and then "
        "the event, with commas between.",
        _PROBLEM,
    )
    test_dataset: OptionalData = optional(
        "", "Data to test on. Without it, a fifth is set aside.", _SIMULATED, _PROBLEM
    )
    site_column: Names = setting(
        "", "A device for each value of this column of the table.", _SIMULATED, _PROBLEM
    )
    group_column: Names = setting(
        "",
        "Rows with the same value in it, such as one patient's, stay on one side of every split.",
        _SIMULATED,
        _PROBLEM,
    )
    sites: OptionalData = optional(
        "",
        "A folder with a file or a sub-folder for each device, in place of `dataset`.",
        _SIMULATED,
        _PROBLEM,
    )
    test_sites: Names = setting(
        "", "Sites that never train, and are the test set.", _SIMULATED, _PROBLEM
    )
    survey: bool = setting(
        False,
        "Compare the sites' data first, and hold back a site with a fault. On for your own sites.",
        _PROBLEM,
    )
    confirmed: Names = setting(
        "",
        "Columns that are right though the survey doubts them, each as `SITE:COLUMN` or `COLUMN`.",
        _SIMULATED,
        _PROBLEM,
    )
    site_test_fraction: Float = setting(
        0.0,
        "The share of its rows that a real site keeps for testing; 0.2 on your own data.",
        _AGREED,
        ge=0,
        lt=1,
    )
    root_dataset: OptionalData = optional(
        "",
        "The auditor's own file or folder, in place of `root` and `root-size`.",
        _SIMULATED,
        _PROBLEM,
    )
    objective: Annotated[
        Literal["auto", "classification", "regression", "survival", "next-word"], AS_WORD
    ] = setting(
        "auto",
        "`classification`, `regression`, `survival`, `next-word`, or `auto` to tell from a "
        "table's label.",
        _PROBLEM,
    )
    positive_class: Annotated[str | None, AS_TEXT] = optional(
        "", "Of two classes, the one that the figures speak of. By default the rarer."
    )
    text_column: Names = setting(
        "", "A table's column of texts, which is then the only input.", _PROBLEM
    )
    categorical_columns: Names = setting(
        "", "Columns of numbers that are categories, with commas between.", _PROBLEM
    )
    ignore_columns: Names = setting("", "Columns to leave out, with commas between.", _PROBLEM)
    keep_columns: Names = setting(
        "",
        "Columns that are inputs though they look like names or row numbers.",
        _SIMULATED,
        _PROBLEM,
    )
    decimal: Literal["", ".", ","] = setting(
        "", "A table's decimal mark, if its cells leave doubt.", _PROBLEM
    )
    date_order: Annotated[Literal["", "day-first", "month-first"], AS_WORD] = setting(
        "",
        "`day-first` or `month-first`, if dates such as 01/02/2024 leave doubt.",
        _SIMULATED,
        _PROBLEM,
    )
    not_missing: Names = setting(
        "", "Words such as `NA` that are categories, and no missing values.", _SIMULATED, _PROBLEM
    )
    image_size: OptionalInt = optional(
        0, "Crop and scale images to this side; 0 keeps them.", _PROBLEM, ge=0, le=4096
    )
    standardise: bool = setting(
        False, "Centre and scale each feature or channel of arrays.", _SIMULATED, _PROBLEM
    )
    validation_fraction: Float = setting(
        0.0, "The share of the training data that is set aside for validation.", ge=0, lt=1
    )
    partition: Annotated[Literal["iid", "dirichlet", "two-class"], AS_WORD] = setting(
        "iid", "How examples are dealt to devices: `iid`, `dirichlet` or `two-class`."
    )
    concentration: Float = setting(0.5, "Of the Dirichlet split. Smaller is more skewed.", gt=0)
    root: Annotated[Literal["partition", "iid", "two-class", "all-class", "borrowed"], AS_WORD] = (
        setting(
            "iid", "The auditor's data: `iid`, `partition`, `two-class`, `all-class` or `borrowed`."
        )
    )
    root_size: Int = setting(100, "Root examples, unless the split decides their number.", ge=1)

    @property
    def has_sites(self) -> bool:
        return bool(self.sites or self.site_column)

    @property
    def benchmark(self) -> str | None:
        """The name of the data set, if it is one that `floa list` names."""
        return None if self.sites else canonical_name(str(self.dataset))

    @property
    def source(self) -> Source:
        """`dataset` as a file, a folder or data in memory, if it is no name."""
        return self.dataset if isinstance(self.dataset, Given) else Path(self.dataset)


class TrainingSpec(Spec):
    """The model, and how the devices and the server train it."""

    task: str | Given | None = optional(
        "", "`module:factory` for your own model and data.", _AGREED, _PROBLEM
    )
    task_options: Options = setting("", "`key=value` pairs for the task's factory.", _PROBLEM)
    model: Code = setting(
        "mlp",
        "`mlp`, `tabular`, `linear`, `cnn`, `resnet18`, `resnet50`, `hf:NAME`, `timm:NAME` or "
        "`module:factory`.",
        _AGREED,
        _PROBLEM,
    )
    model_options: Options = setting(
        "", "`key=value` pairs for the model's factory.", _AGREED, _PROBLEM
    )
    lora_rank: Int = setting(
        0,
        "Of a pretrained model's adapter; with 0 a head alone is trained.",
        _PROBLEM,
        ge=0,
        le=1024,
    )
    hidden_size: Int = setting(
        64, "Hidden units of `mlp` and `tabular`.", _AGREED, _PROBLEM, ge=1, le=1 << 20
    )
    initial_model: OptionalPath = optional(
        "", "A safetensors file, or a run's folder, to start from.", _PROBLEM
    )
    root_start: Int = setting(
        0,
        "Rounds in which the auditor trains the first model on the root data, before round 1.",
        ge=0,
        le=10_000,
    )
    trainer: Code | None = optional(
        "", "A trainer's name, or `module:name`. By default the strategy's.", _AGREED
    )
    trainer_options: Options = setting("", "`key=value` pairs for the trainer.", _AGREED)
    local_steps: Int = setting(
        5,
        "E, the batches that a device trains on in a round; a million at most.",
        _AGREED,
        ge=1,
        le=1_000_000,
    )
    local_epochs: OptionalInt = optional(
        0,
        "If above 0, passes over the data in place of steps; a million at most.",
        _AGREED,
        ge=0,
        le=1_000_000,
    )
    batch_size: Int = setting(50, "Examples in a batch.", _AGREED, ge=1)
    learning_rate: Float = setting(0.1, "η, the devices' learning rate.", _AGREED, gt=0, le=1e6)
    learning_rate_decay: Float = setting(
        1.0, "The factor on η after each round.", _AGREED, gt=0, le=1
    )
    weight_decay: Float = setting(
        0.0, "Adds this times the weights to each gradient.", _AGREED, ge=0
    )
    clip_norm: OptionalFloat = optional(
        0.0, "If above 0, the largest norm of a gradient.", _AGREED, ge=0
    )
    augment: bool = setting(False, "Flip and crop training images at random.", _AGREED, _PROBLEM)
    precision: Annotated[Literal["float32", "bfloat16"], AS_WORD] = setting(
        "float32",
        "Of the products in training. `bfloat16` is for hardware that has it, and slow on other.",
        _PROBLEM,
    )
    device_momentum: Float = setting(
        0.0, "If above 0, devices send a running mean of their updates.", _AGREED, ge=0, lt=1
    )
    alpha: OptionalFloat = optional(
        "",
        "α: the proximal term is (w − W)/α. By default the trainer's: 1, or 10 for `fedspeed`. "
        "The paper has 0.1.",
        _AGREED,
        gt=0,
    )
    beta: Float = setting(
        0.1, "β, the weight of the gradient after the ascent step.", _AGREED, ge=0, le=1
    )
    upload: Annotated[Literal["float32", "bfloat16", "int8"], AS_WORD] = setting(
        "float32", "How updates travel: `float32`, `bfloat16` or `int8`.", _AGREED
    )
    server_learning_rate: Float = setting(
        1.0, "μ, the factor on the aggregated step.", gt=0, le=1e6
    )
    server_optimizer: Annotated[
        Literal["sgd", "momentum", "adam", "annealed-adam", "yogi"], AS_WORD
    ] = setting(
        "sgd",
        "What the server does with that step first: `sgd`, `momentum`, `adam`, `annealed-adam` "
        "or `yogi`.",
    )
    server_optimizer_options: Options = setting("", "`key=value` pairs for that optimiser.")
    keep_best: bool = setting(
        False, "Save the model with the lowest validation loss, and not the last."
    )
    calibrate: bool = setting(
        False,
        "Fit the saved model's probabilities and decision threshold on the validation data.",
        _MAY_CHANGE,
    )
    adapt: bool = setting(
        False, "After the rounds, each site also gets a model of its own.", _MAY_CHANGE
    )


class DefenceSpec(Spec):
    """How updates are judged, and what hides them."""

    strategy: Code = setting(
        "fl-oa",
        "A rule's name or `module:name`, after any steps: `nnm+median`; `fl-oa-cone` on own data.",
        _AGREED,
    )
    strategy_options: Options = setting("", "`key=value` pairs for the rule.", _AGREED)
    kappa: Float = setting(
        0.3, "κ, the share of coordinates that FL-OA audits.", _AGREED, gt=0, le=1
    )
    cleanse: bool = setting(
        False,
        "Remove backdoors: the auditor teaches a fresh model the finished one's answers.",
        _MAY_CHANGE,
    )
    cleanse_dataset: OptionalData = optional(
        "",
        "Clean examples for that, which need no labels. Without it the root data serves.",
        _SIMULATED,
        _MAY_CHANGE,
    )
    cleanse_steps: OptionalInt = optional(
        0, "The fresh model's steps; 0 suits its kind.", _MAY_CHANGE, ge=0, le=10_000_000
    )
    observe: bool = setting(
        False, "Log the strategy's scores, but average all updates.", _MAY_CHANGE
    )
    weighting: Annotated[Literal["equal", "rows"], AS_WORD] = setting(
        "equal", "What a trusted update counts for: `equal`, or its device's `rows` on own sites."
    )
    quorum: Int = setting(
        1,
        "A round with fewer admitted updates leaves the model as it is. Above 1, so does a round "
        "in which an auditor trusts only one.",
        _MAY_CHANGE,
        ge=1,
    )
    num_auditors: Int = setting(1, "Auditors, each with root data of its own.", ge=1, le=15)
    detector: OptionalPath = optional(
        "", "A saved detector for `deepsa`. Without it, one is trained."
    )
    assumed_attackers: OptionalInt = optional(
        -1,
        "The f of rules such as Krum. -1 takes a round's mean attackers, lowered to what the "
        "rule allows for the updates admitted.",
        ge=-1,
    )
    private: bool = setting(
        False,
        "Mask each update (secure aggregation). On in a new deployment on your own data.",
        _AGREED,
    )
    fewest_contributors: Int = setting(
        3,
        "With `private`: this party refuses a step that fewer devices carry.",
        _MAY_CHANGE,
        ge=3,
        le=4096,
    )
    most_audited_rounds: Int = setting(
        1000,
        "With `private`: how many rounds this real auditor ever audits, over all runs.",
        _MAY_CHANGE,
        ge=1,
    )
    privacy_epsilon: OptionalFloat = optional(
        0.0,
        "If above 0, each device's budget of differential privacy for one example, over the run.",
        _AGREED,
        ge=0,
        le=100,
    )
    privacy_delta: Float = setting(1e-5, "The δ of that budget.", _AGREED, ge=1e-12, lt=1)
    privacy_clip: Float = setting(
        1.0, "With that budget, the largest norm of one example's gradient.", _AGREED, gt=0
    )

    @property
    def detector_file(self) -> Path | None:
        """The saved detector, whether the setting or the rule's option names it."""
        option = parse_options(self.strategy_options).get("detector")
        return Path(option) if option else self.detector

    @property
    def steps_and_rule(self) -> list[str | Given]:
        """The parts of `strategy`, of which the rule is the last."""
        if isinstance(self.strategy, Given):
            return [self.strategy]
        return [part.strip() for part in self.strategy.split("+")]


class ThreatSpec(Spec):
    """Who attacks or fails in a simulation, how and when."""

    attack: Code = setting(
        "sign-flip", "An attack's name or `module:name`; `none` on own data.", _SIMULATED
    )
    attack_options: Options = setting("", "`key=value` pairs for the attack.", _SIMULATED)
    attack_fraction: Float = setting(0.5, "The share of devices that attack.", ge=0, le=1)
    attack_sites: Names = setting(
        "", "The names of those that attack, in place of `attack-fraction`.", _SIMULATED
    )
    attack_start: Int = setting(1, "The first round in which they strike.", ge=1)
    attack_every: Int = setting(1, "They strike once in this many rounds.", ge=1)
    attack_probability: Float = setting(
        1.0, "The chance that an attacker strikes in such a round.", ge=0, le=1
    )
    lying_auditors: Int = setting(
        0, "Simulated auditors that side with the attackers.", _SIMULATED, ge=0
    )
    fault: Code = setting("none", "A fault such as `unreliable-1`, beside the attack.", _SIMULATED)
    fault_options: Options = setting("", "`key=value` pairs for that fault.", _SIMULATED)
    fault_fraction: Float = setting(
        1.0, "The share of devices that can have that fault.", ge=0, le=1
    )
    unreliable_probability: Annotated[str, AS_PROBABILITIES, Trait.LIST] = setting(
        "0.2", "The chance of a fault in a round, or a list such as `0.1,0.4` for equal groups."
    )


class RunSpec(Spec):
    """How many take part for how long, where it runs and what it keeps."""

    num_devices: Int = setting(
        20, "Simulated devices, unless the data has sites.", ge=1, le=1_000_000
    )
    fraction_train: Float = setting(
        0.5, "The share of devices in each round; 1 on your own sites.", gt=0, le=1
    )
    num_server_rounds: Int = setting(60, "Rounds.", _MAY_CHANGE, ge=1)
    evaluate_every: Int = setting(
        1, "Rounds between evaluations. The last is always one.", _MAY_CHANGE, ge=1
    )
    evaluate_from: Int = setting(
        1, "Earlier rounds are not evaluated, which speeds up a small model.", _MAY_CHANGE, ge=1
    )
    round_timeout: Float = setting(
        3600.0, "Seconds to wait for a node's reply on Flower.", _MAY_CHANGE, gt=0
    )
    seed: Int = setting(
        0, "Fixes the split, the model, the attackers and every draw.", _AGREED, ge=0, lt=2**32
    )
    include: Names = setting(
        "", "Your own Python files and folders, separated by commas.", _INCIDENTAL
    )
    engine: Annotated[Literal["local", "flower"], AS_WORD] = setting(
        "local", "`local` (one process) or `flower`. `flwr run` defaults to `flower`.", _INCIDENTAL
    )
    accelerator: Annotated[Literal["auto", "cpu", "cuda"], AS_WORD] = setting(
        "auto", "`cpu`, `cuda`, or `auto` for CUDA where there is a GPU.", _INCIDENTAL
    )
    num_supernodes: OptionalInt = optional(
        0,
        "Flower nodes that `floa run` starts, the auditor among them; 0 suits the hardware.",
        _INCIDENTAL,
        ge=0,
        le=1_000_001,
    )
    ray_address: str | None = optional(
        "", "`host:port` of a Ray cluster for `floa run` to use.", _INCIDENTAL
    )
    output_dir: OptionalPath = optional(
        "", "The run's folder. By default a new one in `runs/`.", _INCIDENTAL, _SIMULATED
    )
    track: Annotated[Literal["", "tensorboard", "mlflow"], AS_WORD] = setting(
        "", "Also send each round's figures to `tensorboard` or `mlflow`.", _INCIDENTAL
    )
    checkpoint_every: Int = setting(
        10, "Rounds between checkpoints; 0 for none.", _INCIDENTAL, ge=0
    )
    keep_checkpoints: Int = setting(3, "How many of them to keep.", _INCIDENTAL, ge=1)
    resume: bool = setting(
        False,
        "Go on from the last checkpoint in `output-dir`, if there is one.",
        _INCIDENTAL,
        _SIMULATED,
    )
    resume_from: OptionalInt = optional(
        0, "Go back to this round's checkpoint, and on from there.", _INCIDENTAL, _SIMULATED, ge=0
    )
