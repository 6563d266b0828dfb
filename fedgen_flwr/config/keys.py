"""Every configuration key that belongs to no plug-in: its type, its default and its meaning."""

import math
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from clients.learners.family import Family
from clients.learners.registry import family_of
from clients.protocol.ranges import Amount, Epsilon, Inside, Momentum, Positive, Share

MOST_ROUNDS = 1_000_000
USUAL_ROUNDS = 10

T = TypeVar("T")
Auto: TypeAlias = Literal["auto"]
Count: TypeAlias = Annotated[int, Field(ge=1, le=10**9)]
Rounds: TypeAlias = Annotated[int, Field(ge=1, le=MOST_ROUNDS)]
Whole: TypeAlias = Annotated[int, Field(ge=0, le=10**18)]
Partition: TypeAlias = Literal[
    "auto", "iid", "dirichlet", "dirichlet-split", "classes", "unequal", "natural"
]
PartitionFile: TypeAlias = Annotated[str, Field(pattern=r"\.partition\.npy$")]
"""Where `run` has stored what a `Partitioner` decided."""
Single: TypeAlias = Annotated[T, "single"]
"""A key that cannot be swept."""
Practical: TypeAlias = Annotated[T, "single", "practical"]
"""A key that changes no result, and so may change when a study is resumed."""


class _Group(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="allow",
        defer_build=True,
        use_attribute_docstrings=True,
        alias_generator=lambda name: name.replace("_", "-"),
    )


class _Study(_Group):
    K: Count | Auto = "auto"
    """Clients that train."""
    n: Whole | Auto = "auto"
    """Training rows per client; 0 is all but the held-out share."""
    R: Rounds = USUAL_ROUNDS
    """Rounds. Under the `shards` schedule also the number of shards, so at most n."""
    shard_size: Whole = 0
    """If set, n is R times this, so that the data grow with the rounds."""
    trials: Single[Count] = 1
    """How often each setting is run. Each trial splits the rows among the clients anew."""
    repeats: Single[Count] = 1
    """Runs of each trial that differ only in the update noise and the random start."""
    tune: Single[str] = ""
    """Swept keys whose values are picked on validation rows, anew in each trial, such as `lr`."""
    seed: Whole = 0
    """The source of every random draw."""


class _Data(_Group):
    dataset: Single[str] = "digits"
    """`digits`, `mnist`, `cifar10`, `femnist`, `synthetic-regression`, a hub id, a folder or a
    file."""
    subset: Single[str] = ""
    """Which sheet of a workbook to read, or which part of a hub data set."""
    data_dir: Practical[str] = ""
    """A folder that is searched for the data set's name before the hub; also `FEDGEN_DATA_DIR`."""
    classes: Single[str] = "auto"
    """`1 vs 6`, `0,1 vs 2,3`, a list such as `0,1,2`, `all`, or `none` to predict a number. Of two
    classes that you name, the second is the positive one."""
    label_column: Single[str] = ""
    """The column to predict. By default the one named label, target, class, character or y."""
    client_column: Single[str] = ""
    """The column that names each row's client. For images, by default `writer_id`."""
    group_column: Single[str] = ""
    """The column that names each row's group, such as a patient with several visits. A group's rows
    stay together, the risk is that for a new group, and n counts groups. By default it is
    a column that FedGen finds to be a repeated identifier."""
    time_column: Single[str] = ""
    """A column of dates or numbers. Shards then follow it, the latest rows are held out, and FedGen
    tests for drift. The synthetic regression takes `time`."""
    dictionary: Single[str] = ""
    """A [data dictionary](dictionary.md): a file that declares a table's columns, so that nothing
    about them is guessed, and no rows are reserved for scaling."""
    drop_columns: Single[str] = ""
    """Columns to leave out, separated by commas."""
    categorical_columns: Single[str] = ""
    """Columns whose numbers are categories, separated by commas."""
    missing: Single[str] = ""
    """Values that mean 'missing', such as `chol=0,ca=-9`. A usual code of four digits or more is
    missing by default, and `income!=9999` keeps it. `y!=blank` makes a blank label a class."""
    decimal: Single[Literal["auto", "point", "comma"]] = "auto"
    """A table's decimal mark."""
    header: Single[bool | Auto] = "auto"
    """Whether a table's first row names its columns. Without a header they are `column_1`,
    `column_2` and so on. Auto expects a header, and stops if that row looks like data."""
    independent_rows: Single[bool] = False
    """Your statement that every row is a separate case, although rows repeat each other or a column
    looks like a repeated identifier. All rows are then used, and none are grouped."""
    min_count: Single[Whole] = 0
    """Apply the cell rule of a site's policy with this count, so that a simulation predicts a
    deployment with secure sums. A site's own `min-count` holds if it is higher."""
    dimension: Annotated[int, Field(ge=1, le=500)] = 10
    """Synthetic regression: the number of inputs."""
    spread: Amount = 0.5
    """Synthetic regression: the root mean square distance of a client's parameter from the common
    one, whose length is 1."""
    drift: Amount = 0.0
    """Synthetic regression: how far a client's parameter moves from its first row to its last."""
    label_noise: Amount = 0.05
    """Synthetic regression: the deviation of the noise."""
    tail: Literal["gaussian", "exponential", "weibull"] = "gaussian"
    """Synthetic regression: Gaussian noise, Laplace noise, or symmetric Weibull noise of shape
    1/2."""


class _Clients(_Group):
    partition: Partition | PartitionFile = "auto"
    """How rows go to clients: `iid`; `dirichlet`, where each client draws its mix of classes;
    `dirichlet-split`, where each class is divided among the clients; `classes`, from shards of the
    sorted rows; `unequal`, like `iid` but in sizes that differ; or `natural`."""
    alpha: Positive = 0.5
    """The concentration under `dirichlet`, `dirichlet-split` and `unequal`. The smaller it is, the
    more the clients differ."""
    classes_per_client: Count = 2
    """Under `partition=classes`, how many shards of the sorted rows a client gets."""
    population: Literal["held-out", "test"] = "held-out"
    """Measure the population risk on each client's rows beyond its n, or on the test split."""
    held_out: Annotated[float, Field(ge=0, lt=1)] | Literal["plan", "checkpoint"] = 0.2
    """The share of a client's rows held out when n is 0; under `tune`, as many again validate.
    `plan` chooses the share that makes the certificate small. `checkpoint` trains on every row, and
    certifies an earlier round's model on the later shards. Both use no more rows than n. With 0,
    one model is fitted on every row, and has no risk on new rows."""
    unseen: Whole | Inside | Literal["each"] = 0
    """Clients kept out of training, beside the K: a count, a share of all clients, or `each` to
    leave out every named client in turn."""
    unseen_clients: Single[str] = ""
    """Named clients to keep out of training, separated by commas."""
    weights: Literal["auto", "uniform", "size"] = "auto"
    """How much each client counts, in the mean model and in the risks. Clients with the same n
    count the same under either value."""
    noisy_clients: Share = 0.0
    """The share of clients whose inputs get Gaussian noise."""
    input_noise: Amount = 0.2
    """That noise's deviation, on standardised inputs."""


class _Model(_Group):
    model: str = "svm"
    """`svm`, `logistic`, `linear`, `trees`, `mlp`, `cnn`, `resnet8`, `resnet20`, `resnet56`, or
    `module:factory` for an `nn.Module` or a learner. The synthetic regression needs `linear`.
    `effects` estimates odds ratios or differences, and does not predict."""
    hidden: str = "200-200"
    """`mlp`: the widths of its hidden layers, joined by hyphens."""
    depth: Annotated[int, Field(ge=1, le=10)] | Auto = "auto"
    """`trees`: the levels of splits in each tree."""
    trainer: Literal["auto", "plain", "fused", "side-by-side", "captured"] = "auto"
    """Networks: how the steps are computed, which changes results only by rounding. Auto is the
    fastest way that fits the module."""
    epochs: Annotated[int, Field(ge=1, le=100_000)] | Auto = "auto"
    """Passes over a client's rows of the round."""
    batch_size: Count | Auto = "auto"
    """Rows in a local step."""
    lr: Positive | Auto = "auto"
    """The local step size; for `trees`, the share of its best step that each tree takes."""
    lr_decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The factor by which the local step size is multiplied after each round."""
    anneal: Annotated[float, Field(gt=0, le=1)] | Auto = "auto"
    """Linear models: the step size falls smoothly over the whole training, whatever R is, to this
    share of `lr`."""
    weight_decay: Amount | Auto = "auto"
    """The penalty on the weights. It spares intercepts, biases and normalisation."""
    class_weight: Literal["none", "balanced"] = "none"
    """On a table, `balanced` makes every class count the same in the training."""
    optimizer: Literal["auto", "sgd", "adam", "adamw"] = "auto"
    """Networks: the local optimizer, which starts anew each round."""
    momentum: Momentum = 0.0
    """Networks: local momentum, which starts anew each round."""
    proximal: Amount = 0.0
    """The weight μ of the pull μ/2 ‖w − w₀‖² towards the round's first model (FedProx)."""
    local: str = ""
    """Networks: `module:factory` for your own local loss, optimizer or step."""
    augment: bool | Auto = "auto"
    """Networks: random crops and flips."""
    normalisation: Literal["average", "estimate"] = "average"
    """Networks: average the normalisation statistics, or have the clients estimate them anew before
    each evaluation."""
    features: Annotated[int, Field(ge=0, le=100000)] = 4000
    """SVM: random Fourier features of the standardised inputs; 0 for none."""
    gamma: Positive | Literal["scale"] = "scale"
    """SVM: the RBF kernel is exp(−gamma ‖x − x′‖²)."""
    kernel: Literal["auto", "rbf", "mixed"] = "auto"
    """SVM: the RBF kernel, or its sum with a linear one."""
    intercept: bool | Auto = "auto"
    """Linear models: a bias term."""
    radius: Amount = 0.0
    """SVM and `linear`: project the weights onto this ball after every step; 0 for none."""
    margin: Amount = 0.2
    """SVM: the θ of the margin loss."""
    solver: Literal["auto", "exact", "sgd"] = "auto"
    """`exact` is the model's own algorithm: for `linear` and `logistic`, the exact minimiser from
    the clients' sums."""
    init: Single[str] = "auto"
    """The first model: `zeros`, `sphere`, a saved model or results folder, or plain weights in a
    safetensors or `.pt` file."""
    independent_init: Single[bool] = False
    """Your statement that a pretrained first model was made without any of these rows or unseen
    clients. Without it, certificates that depend on that are withheld."""


class _Schedule(_Group):
    schedule: Literal["shards", "epochs", "steps"] = "shards"
    """What a client trains on in a round: one of R disjoint `shards`; all its rows, for `epochs`;
    or its part of a fixed number of `steps` over all its rows."""
    passes: Rounds = 1
    """How often the R shards are gone through: R × passes rounds in all, and at most a
    million."""
    steps: Annotated[int, Field(ge=0, le=10_000_000)] = 0
    """Under the `steps` schedule, each client's local steps in all."""
    strategy: str = "fedavg"
    """The algorithm: `fedavg`, `fedprox`, `scaffold`, `fednova`, `fedsam`, `fedavgm`, `fedadam`,
    `fedyogi`, `median`, `relay`; the personalised `finetune`, `fedper`, `fedbn` and `ditto`; or
    `module:factory` for your own."""
    personalise: Single[str] = ""
    """`finetune` also scores each client's own model: the global one after one more local
    training. `module:factory` names an algorithm whose `personalise` does that."""
    per_round: Whole = 0
    """Clients per round; 0 for all. Under `epochs` they are drawn anew in each round. Otherwise
    they are drawn in balanced cycles, and each has as many shards as visits."""
    secure_sums: Single[bool | Auto] = "auto"
    """Whether the sites mask their sums, so that the server sees only totals."""
    epsilon: Epsilon = math.inf
    """Makes the training differentially private for each training row, or each group; `inf` for no
    noise. See [differential privacy](privacy.md)."""
    row_clip: Annotated[float, Field(ge=1e-6, le=1e6)] | Auto = "auto"
    """Under `epsilon`, the length to which each row's gradient is cut."""


class _Measurement(_Group):
    update_noise: Amount = 0.0
    """The deviation of Gaussian noise on every client's update, for the PAC-Bayes bounds. It
    follows from the seed, so it gives no privacy."""
    clip: Amount = 0.0
    """The largest norm of a client's update; 0 for any."""
    metrics: Single[str] = "auto"
    """Measures beside the risk, separated by commas: `auc`, `average-precision`, `balanced-error`,
    `sensitivity`, `specificity`, `log-loss`, `brier`, `calibration`, `calibration-slope`,
    `observed-over-expected`, `rmse`, `mae`, `r2`, `membership`, or `module:factory` for your own.
    Auto is the main ones on your own table of classes, else none."""
    target_sensitivity: Single[Share] = 0.0
    """Two classes: if set, a threshold that finds this share of the positive class is chosen on
    validation rows, and measured on the others."""
    delta: Single[Inside] = 0.05
    """The probability with which a certificate may fail."""
    error_tolerance: Single[Amount] = 0.0
    """A regression: measure and certify the share of rows whose error is above this."""
    certificates: Single[bool] = True
    """Whether to compute certificates."""
    baselines: Single[bool | Auto] = "auto"
    """Also train each named client alone and, in a simulation, all pooled."""
    contraction: Single[bool] = False
    """SVM and `linear`: estimate the contraction coefficient q of Theorem 4.1, from two more runs
    with random starts in each of the first 10 trials."""
    intervals: Single[Literal["auto", "pool", "corrected"]] = "auto"
    """`pool` intervals show how much results vary when the same rows are split again. `corrected`
    ones are for the trained models' error on new rows, of which the rows are a sample."""
    evaluate_every: Single[Whole | Auto] = "auto"
    """Rounds between evaluations; 0 for the last only. Auto evaluates the SVM and `linear` in every
    round of the first 3 trials (in a sweep, in up to 50 rounds; on a very large table, in the
    last), and a network as often as a fifth of the time allows. Under `schedule=epochs` every
    trial is evaluated, and at least 10 times."""


class _Running(_Group):
    device: Practical[str] = "auto"
    """`cpu`, `cuda` or `cuda:N`. Auto is a GPU if there is one."""
    memory: Practical[Annotated[float, Field(ge=0.001)]] = 2.0
    """The budget in GB for cached features, and for the models and client states of the runs that
    ride in one message."""
    output_dir: Practical[str] = ""
    """Where results folders go: by default `FEDGEN_OUTPUT_DIR`, or else `~/fedgen-results`."""
    name: Practical[str] = ""
    """The results folder's name; by default from the time."""
    resume: Practical[str] = ""
    """A results folder to continue, or to add trials or values to."""
    accept_edits: Practical[bool] = False
    """Go on although your own code was edited since the study began or the first model was trained.
    Set it only if the edit changes no result."""
    report: Practical[bool] = True
    """Whether to write the report at the end."""
    tensorboard: Practical[bool] = False
    """Whether to log the risks for TensorBoard."""
    sites: Practical[str] = ""
    """The real sites that must take part, separated by commas."""
    wait: Practical[Amount] = 300.0
    """Seconds to wait for an absent node."""
    timeout: Practical[Positive] = 3600.0
    """Seconds to wait for a connected site's reply before asking again."""
    on_missing: Practical[Literal["stop", "continue"]] = "stop"
    """When a site stays away: stop with a checkpoint, or go on without it and mark the results."""


class Config(_Running, _Measurement, _Schedule, _Model, _Clients, _Data, _Study):
    """One setting: a value for every key. Plug-ins' own keys are its extra fields."""

    @model_validator(mode="before")
    @classmethod
    def _with_rounds(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Fill in R, passes and held-out at once, since the other defaults depend on them."""
        family = family_of(values.get("model", cls.model_fields["model"].default))
        usual = {"R": family.defaults.get("R", USUAL_ROUNDS), "passes": 1}
        needs_shards = values.get("held-out") == "checkpoint" or values.get("per-round")
        is_open = values.get("R", "auto") == "auto" and values.get("schedule", "shards") == "shards"
        if values.get("epsilon", math.inf) < math.inf and is_open and not needs_shards:
            # The noise weighs least in one large shard, and is tamed by averaging often.
            usual = {"R": 1, "passes": 10 if family.is_light else 40}
        usual_share = cls.model_fields["held_out"].default
        if not family.makes_predictions and values.get("held-out", usual_share) == usual_share:
            values = values | {"held-out": 0.0}
        return values | {key: usual[key] for key in usual if values.get(key, "auto") == "auto"}

    @property
    def holds_nothing_out(self) -> bool:
        """Whether one model is fitted on every row."""
        return self.held_out == 0

    @property
    def is_private(self) -> bool:
        """Whether it trains with differential privacy."""
        return self.epsilon < math.inf

    @property
    def family(self) -> Family:
        """What kind of model it trains."""
        return family_of(self.model)

    @property
    def names_a_first_model(self) -> bool:
        """Whether `init` is a file or a folder, and no word."""
        return self.init not in ("auto", "zeros", "sphere")

    @property
    def may_use_gpu(self) -> bool:
        """Whether a GPU can train its model, and is allowed to."""
        return not self.family.is_light and self.device != "cpu"

    @property
    def validates(self) -> bool:
        """Whether something is chosen on validation rows."""
        return bool(self.tune or self.target_sensitivity)

    def __getitem__(self, key: str) -> Any:
        """Return the value of a key that is spelt with hyphens; None if the setting lacks it."""
        extra = self.model_extra or {}
        return getattr(self, key.replace("-", "_"), extra.get(key))


class Resolved(Config):
    """A setting whose defaults are filled in.

    Where `auto` is left, it is a value in its own right that a node acts on: `init`, `trainer`,
    `device`, `header` and `decimal`. `named_metrics.py` and `evaluation.py` resolve
    `metrics` and `evaluate-every`, for the whole study and for each run.
    """

    K: int
    n: int
    unseen: int | Literal["each"]
    partition: str
    weights: Literal["uniform", "size"]
    depth: int
    epochs: int
    batch_size: int
    lr: float
    anneal: float
    weight_decay: float
    gamma: float
    kernel: Literal["rbf", "mixed"]
    intercept: bool
    augment: bool
    solver: Literal["exact", "sgd"]
    baselines: bool
    secure_sums: bool
    row_clip: float
    optimizer: Literal["sgd", "adam", "adamw"]
    intervals: Literal["pool", "corrected"]


GROUPS: dict[str, type[BaseModel]] = {
    "Study": _Study,
    "Data": _Data,
    "Clients": _Clients,
    "Model and local training": _Model,
    "Schedule and server": _Schedule,
    "Measurement": _Measurement,
    "Running": _Running,
}
