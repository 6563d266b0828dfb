"""Every configuration key that belongs to no plug-in: its type, its default and its meaning.

A key that nodes act on is a field of `DataSpec`, `Partition` or `Training`, which has its default.
A `title` says which values are allowed, where the type and its limits do not.
"""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeAlias, TypeVar, cast

from pydantic import BaseModel, ConfigDict, Field

from clients.learners.family import Family
from clients.learners.registry import family_of
from clients.protocol.data import NAMED_DATASETS, DataSpec, DecimalMark
from clients.protocol.model import TrainerName, Training
from clients.protocol.ranges import Amount, Epsilon, Inside, Momentum, Positive, Share
from clients.protocol.run import Partition, Population, Tail, is_split

MOST_ROUNDS = 1_000_000
USUAL_ROUNDS = 10
USUAL_HELD_OUT = 0.2
NO_FAULT = "none"

T = TypeVar("T")
Auto: TypeAlias = Literal["auto"]
Count: TypeAlias = Annotated[int, Field(ge=1, le=10**9)]
Rounds: TypeAlias = Annotated[int, Field(ge=1, le=MOST_ROUNDS)]
Whole: TypeAlias = Annotated[int, Field(ge=0, le=10**18)]
PartitionName: TypeAlias = Literal[
    "auto", "iid", "dirichlet", "dirichlet-split", "classes", "unequal", "natural"
]
PartitionFile: TypeAlias = Annotated[str, Field(pattern=r"\.partition\.npy$")]
"""Where `run` has stored what a `Partitioner` decided."""
Open: TypeAlias = Annotated[T, "open"]
"""A key whose default is a word, `auto`, until `defaults.py` has filled in a value of this type."""
AUTO: Any = "auto"
Single: TypeAlias = Annotated[T, "single"]
"""A key that cannot be swept."""
ForSGD: TypeAlias = Annotated[T, "for SGD"]
"""A key that means nothing to an exact solver."""
Practical: TypeAlias = Annotated[T, "single", "practical"]
"""A key that changes no result, and so may change when a study is resumed."""


class _Group(BaseModel):
    """A section of the reference page. A subclass's docstring is its heading."""

    model_config = ConfigDict(
        frozen=True,
        extra="allow",
        defer_build=True,
        use_attribute_docstrings=True,
        alias_generator=lambda name: name.replace("_", "-"),
    )


class _Study(_Group):
    """Study"""

    K: Open[Count] = AUTO
    """Clients that train."""
    n: Open[Whole] = AUTO
    """Training rows per client; 0 is all but the held-out share."""
    R: Open[Rounds] = AUTO
    """Rounds. Under the `shards` schedule also the number of shards, so at most n."""
    shard_size: Whole = 0
    """If set, n is R times this, so that the data grow with the rounds."""
    trials: Single[Count] = 1
    """How often each setting is run. Each trial splits the rows among the clients anew."""
    repeats: Single[Count] = 1
    """Runs of each trial that differ only in the update noise and the random start."""
    tune: Single[str] = ""
    """Swept keys whose values are picked on validation rows, anew in each trial, such as `lr`."""
    seed: Whole = Training.seed
    """The source of every random draw."""


class _Data(_Group):
    """Data"""

    dataset: Single[str] = Field(DataSpec.dataset, min_length=1, title="a name, a hub id or a path")
    """`digits`, `mnist`, `cifar10`, `femnist`, `synthetic-regression`, a hub id, a folder or a
    file."""
    subset: Single[str] = DataSpec.subset
    """Which sheet of a workbook to read, or which part of a hub data set."""
    data_dir: Practical[str] = DataSpec.data_dir
    """A folder that is searched for the data set's name before the hub; also `FEDGEN_DATA_DIR`."""
    classes: Single[str] = "auto"
    """`1 vs 6`, `0,1 vs 2,3`, a list such as `0,1,2`, `all`, or `none` to predict a number. Of two
    classes that you name, the second is the positive one."""
    label_column: Single[str] = DataSpec.label_column
    """The column to predict. By default the one named label, target, class, character or y."""
    client_column: Single[str] = DataSpec.client_column
    """The column that names each row's client. For images, by default `writer_id`."""
    group_column: Single[str] = DataSpec.group_column
    """The column that names each row's group, such as a patient with several visits. A group's rows
    stay together, the risk is that for a new group, and n counts groups. By default it is
    a column that FedGen finds to be a repeated identifier."""
    time_column: Single[str] = DataSpec.time_column
    """A column of dates or numbers. Shards then follow it, the latest rows are held out, and FedGen
    tests for drift. The synthetic regression takes `time`."""
    dictionary: Single[str] = ""
    """A [data dictionary](dictionary.md): a file that declares a table's columns, so that nothing
    about them is guessed, and no rows are reserved for scaling."""
    drop_columns: Single[str] = DataSpec.drop_columns
    """Columns to leave out, separated by commas."""
    categorical_columns: Single[str] = DataSpec.categorical_columns
    """Columns whose numbers are categories, separated by commas."""
    missing: Single[str] = DataSpec.missing
    """Values that mean 'missing', such as `chol=0,ca=-9`. A usual code of four digits or more is
    missing by default, and `income!=9999` keeps it. `y!=blank` makes a blank label a class."""
    decimal: Single[DecimalMark] = DataSpec.decimal
    """A table's decimal mark."""
    header: Single[bool | Auto] = DataSpec.header
    """Whether a table's first row names its columns. Without a header they are `column_1`,
    `column_2` and so on. Auto expects a header, and stops if that row looks like data."""
    independent_rows: Single[bool] = DataSpec.independent_rows
    """Your statement that every row is a separate case, although rows repeat each other or a column
    looks like a repeated identifier. All rows are then used, and none are grouped."""
    min_count: Single[Whole] = DataSpec.min_count
    """Apply the cell rule of a site's policy with this count, so that a simulation predicts a
    deployment with secure sums. A site's own `min-count` holds if it is higher."""
    dimension: Annotated[int, Field(ge=1, le=500)] = Partition.dimension
    """Synthetic regression: the number of inputs."""
    spread: Amount = Partition.spread
    """Synthetic regression: the root mean square distance of a client's parameter from the common
    one, whose length is 1."""
    drift: Amount = Partition.drift
    """Synthetic regression: how far a client's parameter moves from its first row to its last."""
    label_noise: Amount = Partition.label_noise
    """Synthetic regression: the deviation of the noise."""
    tail: Tail = Partition.tail
    """Synthetic regression: Gaussian noise, Laplace noise, or symmetric Weibull noise of shape
    1/2."""


class _Clients(_Group):
    """Clients"""

    partition: PartitionName | PartitionFile = "auto"
    """How rows go to clients: `iid`; `dirichlet`, where each client draws its mix of classes;
    `dirichlet-split`, where each class is divided among the clients; `classes`, from shards of the
    sorted rows; `unequal`, like `iid` but in sizes that differ; or `natural`."""
    alpha: Positive = Partition.alpha
    """The concentration under `dirichlet`, `dirichlet-split` and `unequal`. The smaller it is, the
    more the clients differ."""
    classes_per_client: Count = Partition.classes_per_client
    """Under `partition=classes`, how many shards of the sorted rows a client gets."""
    population: Population = Partition.population
    """Measure the population risk on each client's rows beyond its n, or on the test split."""
    held_out: Annotated[float, Field(ge=0, lt=1)] | Count | Literal["plan", "checkpoint"] = (
        USUAL_HELD_OUT
    )
    """The share of a client's rows held out when n is 0; under `tune`, as many again validate.
    With n set, all other rows are held out, but without `time-column` at most 10,000 for `cnn`,
    a ResNet or your own model. A whole number is the most rows that the K clients hold out in all.
    `plan` chooses the share that makes the certificate small. `checkpoint` trains on every row, and
    certifies an earlier round's model on the later shards. Both use no more rows than n. With 0,
    a model is fitted on every row, and has no risk on new rows but those of `unseen=each`."""
    unseen: Whole | Inside | Literal["each"] = Partition.unseen
    """Clients kept out of training, beside the K: a count, a share of all clients, or `each` to
    leave out every named client in turn."""
    unseen_clients: Single[str] = ""
    """Named clients to keep out of training, separated by commas."""
    weights: Literal["auto", "uniform", "size"] = "auto"
    """How much each client counts, in the mean model and in the risks. Clients with the same n
    count the same under either value."""
    noisy_clients: Share = Partition.noisy_clients
    """The share of clients whose inputs get Gaussian noise."""
    input_noise: Amount = Partition.input_noise
    """That noise's deviation, on standardised inputs."""
    fault: ForSGD[str] = NO_FAULT
    """How some clients misbehave in the training: `dropout`, `slow`, `flip-labels`, `opposite`, or
    `module:factory` for your own. See [faulty clients](methods.md#faulty-clients)."""
    faulty: Share = 0.2
    """The share of the K clients that have that fault, rounded down."""


class _Model(_Group):
    """Model and local training"""

    model: str = Training.model
    """`svm`, `logistic`, `linear`, `trees`, `mlp`, `cnn`, `resnet8`, `resnet20`, `resnet56`, or
    `module:factory` for an `nn.Module` or a learner. The synthetic regression needs `linear`.
    `effects` estimates odds ratios or differences, and does not predict."""
    hidden: str = Field(
        Training.hidden,
        pattern=r"^[1-9]\d{0,3}(-[1-9]\d{0,3}){0,19}$",
        title="up to 20 widths from 1 to 9999, joined by hyphens, such as 200-200",
    )
    """`mlp`: the widths of its hidden layers, joined by hyphens."""
    depth: Open[Annotated[int, Field(ge=1, le=10)]] = AUTO
    """`trees`: the levels of splits in each tree."""
    trainer: TrainerName = Training.trainer
    """Networks: how the steps are computed, which changes results only by rounding. Auto is the
    fastest way that fits the module."""
    epochs: ForSGD[Open[Annotated[int, Field(ge=1, le=100_000)]]] = AUTO
    """Passes over a client's rows of the round."""
    batch_size: ForSGD[Open[Count]] = AUTO
    """Rows in a local step."""
    lr: ForSGD[Open[Positive]] = AUTO
    """The local step size; for `trees`, the share of its best step that each tree takes."""
    lr_decay: ForSGD[Annotated[float, Field(gt=0, le=1)]] = Training.lr_decay
    """The factor by which the local step size is multiplied after each round."""
    anneal: ForSGD[Open[Annotated[float, Field(gt=0, le=1)]]] = AUTO
    """Linear models: the step size falls smoothly over the whole training, whatever R is, to this
    share of `lr`."""
    weight_decay: ForSGD[Open[Amount]] = AUTO
    """The penalty on the weights. It spares intercepts, biases and normalisation."""
    class_weight: Literal["none", "balanced"] = "none"
    """On a table, `balanced` makes every class count the same in the training."""
    optimizer: Literal["auto", "sgd", "adam", "adamw"] = "auto"
    """Networks: the local optimizer, which starts anew each round."""
    momentum: Momentum = Training.momentum
    """Networks: local momentum, which starts anew each round."""
    proximal: ForSGD[Amount] = Training.proximal
    """The weight μ of the pull μ/2 ‖w − w₀‖² towards the round's first model (FedProx)."""
    local: str = Training.local
    """Networks: `module:factory` for your own local loss, optimizer or step."""
    augment: Open[bool] = AUTO
    """Networks: random crops and flips."""
    normalisation: Literal["average", "estimate"] = "average"
    """Networks: average the normalisation statistics, or have the clients estimate them anew before
    each evaluation."""
    features: Annotated[int, Field(ge=0, le=100000)] = Training.features
    """SVM: random Fourier features of the standardised inputs; 0 for none."""
    gamma: Open[Positive] = cast("Any", "scale")
    """SVM: the RBF kernel is exp(−gamma ‖x − x′‖²)."""
    kernel: Literal["auto", "rbf", "mixed"] = "auto"
    """SVM: the RBF kernel, or its sum with a linear one."""
    intercept: Open[bool] = AUTO
    """Linear models: a bias term."""
    radius: ForSGD[Amount] = Training.radius
    """SVM and `linear`: project the weights onto this ball after every step; 0 for none."""
    margin: Amount = Training.margin
    """SVM: the θ of the margin loss."""
    solver: Literal["auto", "exact", "sgd"] = "auto"
    """`exact` is the model's own algorithm: for `linear` and `logistic`, the exact minimiser from
    the clients' sums."""
    init: ForSGD[Single[str]] = Training.init
    """The first model: `zeros`, `sphere`, a saved model or results folder, or plain weights in a
    safetensors or `.pt` file."""
    independent_init: Single[bool] = False
    """Your statement that a pretrained first model was made without any of these rows or unseen
    clients. Without it, certificates that depend on that are withheld."""


class _Schedule(_Group):
    """Schedule and server"""

    schedule: ForSGD[Literal["shards", "epochs", "steps"]] = "shards"
    """What a client trains on in a round: one of R disjoint `shards`; all its rows, for `epochs`;
    or its part of a fixed number of `steps` over all its rows."""
    passes: ForSGD[Open[Rounds]] = AUTO
    """How often the R shards are gone through: R × passes rounds in all, and at most a
    million."""
    steps: Annotated[int, Field(ge=0, le=10_000_000)] = Training.steps
    """Under the `steps` schedule, each client's local steps in all."""
    strategy: ForSGD[str] = "fedavg"
    """The algorithm: `fedavg`, `fedprox`, `scaffold`, `fednova`, `fedsam`, `fedavgm`, `fedadam`,
    `fedyogi`, `median`, `relay`; the personalised `finetune`, `fedper`, `fedbn` and `ditto`; or
    `module:factory` for your own."""
    personalise: ForSGD[Single[str]] = ""
    """`finetune` also scores each client's own model: the global one after one more local
    training. `module:factory` names an algorithm whose `personalise` does that."""
    per_round: ForSGD[Whole] = 0
    """Clients per round; 0 for all. Under `epochs` they are drawn anew in each round. Otherwise
    they are drawn in balanced cycles, and each has as many shards as visits."""
    secure_sums: Single[Open[bool]] = AUTO
    """Whether the sites mask their sums, so that the server sees only totals."""
    epsilon: Epsilon = Field(math.inf, title="a number from 0.01 to 1000, or inf")
    """Makes the training differentially private for each training row, or each group; `inf` for no
    noise. See [differential privacy](privacy.md)."""
    row_clip: Open[Annotated[float, Field(ge=1e-6, le=1e6)]] = AUTO
    """Under `epsilon`, the length to which each row's gradient is cut."""


class _Measurement(_Group):
    """Measurement"""

    update_noise: ForSGD[Amount] = Training.update_noise
    """The deviation of Gaussian noise on every client's update, for the PAC-Bayes bounds. It
    follows from the seed, so it gives no privacy."""
    clip: ForSGD[Amount] = Training.clip
    """The largest norm of a client's update; 0 for any."""
    metrics: Single[str] = "auto"
    """Measures beside the risk, separated by commas: `auc`, `average-precision`, `balanced-error`,
    `sensitivity`, `specificity`, `log-loss`, `brier`, `calibration`, `calibration-slope`,
    `observed-over-expected`, `rmse`, `mae`, `r2`, `membership`, or `module:factory` for your own
    metric or statistic. Auto is the main ones on your own table of classes, else none."""
    target_sensitivity: Single[Share] = 0.0
    """Two classes: if set, a threshold that finds this share of the positive class is chosen on
    validation rows, and measured on the others."""
    delta: Single[Inside] = 0.05
    """The probability with which a certificate may fail."""
    error_tolerance: Single[Amount] = 0.0
    """A regression: measure and certify the share of rows whose error is above this."""
    certificates: Single[bool] = True
    """Whether to compute certificates."""
    baselines: Single[Open[bool]] = AUTO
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
    trial is evaluated, and at least 10 times. Under `per-round`, the evaluations of a run score at
    most 500,000 clients in all, or else each client once."""


class _Running(_Group):
    """Running"""

    device: Practical[str] = Field(
        Training.device, pattern=r"^(auto|cpu|cuda(:\d+)?)$", title="auto, cpu, cuda or cuda:N"
    )
    """`cpu`, `cuda` or `cuda:N`. Auto is a GPU if there is one."""
    memory: Practical[Annotated[float, Field(ge=0.001)]] = 2.0
    """The budget in GB for cached features, and for the models and client states of the runs that
    are trained together."""
    output_dir: Practical[str] = ""
    """Where results folders go: by default `FEDGEN_OUTPUT_DIR`, or else `~/fedgen-results`."""
    name: Practical[str] = Field(
        "",
        pattern=r"^([^./\\\x00-\x1f][^/\\\x00-\x1f]*)?$",
        title="a plain folder name, and use output-dir for its place",
    )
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
    """One setting: a value for every key. Plug-ins' own keys are its extra fields.

    Once the setting is resolved, no `Open` key is `auto`. For `init`, `trainer`, `device`, `header`
    and `decimal`, a node acts on that word. `named_metrics.py` and `evaluation.py` resolve
    `metrics` and `evaluate-every`, for the whole study and for each run.
    """

    @classmethod
    def of(cls, values: dict[str, Any]) -> "Config":
        """Take checked values. Fill in R, passes and held-out, since other defaults need them."""
        family = family_of(values.get("model", Training.model))
        usual = {"R": family.defaults.get("R", USUAL_ROUNDS), "passes": 1}
        needs_shards = values.get("held-out") == "checkpoint" or values.get("per-round")
        is_open = values.get("R", "auto") == "auto" and values.get("schedule", "shards") == "shards"
        if values.get("epsilon", math.inf) < math.inf and is_open and not needs_shards:
            # The noise weighs least in one large shard, and is tamed by averaging often.
            usual = {"R": 1, "passes": 10 if family.is_light else 40}
        filled = {key: usual[key] for key in usual if values.get(key, "auto") == "auto"}
        if not family.makes_predictions and values.get("held-out") in (None, USUAL_HELD_OUT):
            filled["held-out"] = 0.0
        return cls.model_construct(**values | filled)

    @property
    def has_own_data(self) -> bool:
        """Whether `dataset` is none of the named data sets."""
        return self.dataset not in NAMED_DATASETS

    @property
    def has_named_clients(self) -> bool:
        """Whether its clients are those that the data name."""
        return self.partition == "natural"

    @property
    def is_split(self) -> bool:
        """Whether its partition divides all rows at once."""
        return is_split(self.partition)

    @property
    def total_rounds(self) -> int:
        """The rounds of all passes."""
        return self.R * self.passes

    @property
    def n_is_a_budget(self) -> bool:
        """Whether n counts all the rows that a client may use, and not only those that train."""
        return isinstance(self.held_out, str)

    @property
    def holds_out_a_count(self) -> bool:
        """Whether `held-out` is a number of rows, and no share."""
        return not isinstance(self.held_out, str) and self.held_out >= 1

    @property
    def other_uses(self) -> int:
        """For how many purposes a client keeps rows out of training: to report, to validate."""
        reports = self.population != "test" and self.held_out not in ("checkpoint", 0)
        return reports + self.validates

    @property
    def holds_nothing_out(self) -> bool:
        """Whether one model is fitted on every row."""
        return self.held_out == 0

    @property
    def is_private(self) -> bool:
        """Whether it trains with differential privacy."""
        return self.epsilon < math.inf

    @property
    def has_fault(self) -> bool:
        """Whether some of its clients misbehave."""
        return self.fault != NO_FAULT and self.faulty > 0

    @property
    def faulty_count(self) -> int:
        """How many clients the key `faulty` means, once K is resolved."""
        return int(self.K * (self.faulty + 1e-12))

    @property
    def follows_time(self) -> bool:
        """Whether a client's rows are in the order of time."""
        return bool(self.time_column or self.drift)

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

    def updated(self, values: Mapping[str, Any]) -> "Config":
        """Return the setting with other values for some keys, which are spelt with hyphens."""
        by_field = {FIELD_NAMES.get(key, key): value for key, value in values.items()}
        return self.model_copy(update=by_field)

    def __getitem__(self, key: str) -> Any:
        """Return the value of a key that is spelt with hyphens; None if the setting lacks it."""
        extra = self.model_extra or {}
        return vars(self).get(key.replace("-", "_"), extra.get(key))


FIELD_NAMES = {str(field.alias): name for name, field in Config.model_fields.items()}
