"""Every configuration key: its type, its default and its documentation."""

from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BaseModel, ConfigDict, Field

from fedgen_flwr.ranges import Amount, Inside, Positive, Share

LATEST_RULES = 2

Auto: TypeAlias = Literal["auto"]
Count: TypeAlias = Annotated[int, Field(ge=1, le=10**9)]
Whole: TypeAlias = Annotated[int, Field(ge=0, le=10**18)]
Momentum: TypeAlias = Annotated[float, Field(ge=0, lt=1)]


def _key(group: str, text: str, *, sweeps: bool = True, shapes: bool = True) -> Any:
    """`shapes`: whether the key can change a result, and so must stay as it is on resume."""
    extra: dict[str, Any] = {"group": group, "sweeps": sweeps and shapes, "shapes": shapes}
    return Field(description=text, json_schema_extra=extra)


def _study(text: str, *, sweeps: bool = True) -> Any:
    return _key("Study", text, sweeps=sweeps)


def _data(text: str) -> Any:
    return _key("Data", text, sweeps=False)


def _clients(text: str, *, sweeps: bool = True) -> Any:
    return _key("Clients", text, sweeps=sweeps)


def _model(text: str, *, sweeps: bool = True) -> Any:
    return _key("Model and local training", text, sweeps=sweeps)


def _server(text: str) -> Any:
    return _key("Schedule and server", text)


def _measure(text: str, *, sweeps: bool = False) -> Any:
    return _key("Measurement", text, sweeps=sweeps)


def _running(text: str) -> Any:
    return _key("Running", text, shapes=False)


class Config(BaseModel):
    """One setting: a value for every key. `Keys` adds sweeps."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        alias_generator=lambda name: name.replace("_", "-"),
    )

    K: Annotated[
        Count | Auto,
        _study(
            "Clients that train. Auto is every client where the data name clients, and "
            "otherwise 10."
        ),
    ] = "auto"
    n: Annotated[
        Whole | Auto,
        _study(
            "Training rows per client; 0 is all but the held-out share. Auto is 100 for the named "
            "data sets and 0 for your own."
        ),
    ] = "auto"
    R: Annotated[
        Count,
        _study("Rounds. Under the `shards` schedule also the number of shards, so at most n."),
    ] = 10
    shard_size: Annotated[
        Whole, _study("If set, n is R times this, so that the data grow with the rounds.")
    ] = 0
    trials: Annotated[Count, _study("Each trial deals the rows anew.", sweeps=False)] = 1
    repeats: Annotated[
        Count,
        _study(
            "Runs of each trial that differ only in the update noise and the random start.",
            sweeps=False,
        ),
    ] = 1
    seed: Annotated[Whole, _study("The source of every random draw.")] = 0
    rules: Annotated[
        Annotated[int, Field(ge=1, le=LATEST_RULES)] | Auto,
        _study(
            "Which edition of FedGen's rules reads tables and resolves `auto`. A stored study or "
            "model keeps the edition that made it, so you need not set this.",
            sweeps=False,
        ),
    ] = "auto"

    dataset: Annotated[
        str,
        _data(
            "`digits`, `mnist`, `cifar10`, `femnist`, `synthetic-regression`, a hub id, a "
            "folder or a file."
        ),
    ] = "digits"
    data_dir: Annotated[
        str,
        _key(
            "Data",
            "A folder that is searched for the data set's name before the hub; also "
            "`FEDGEN_DATA_DIR`.",
            shapes=False,
        ),
    ] = ""
    classes: Annotated[
        str,
        _data(
            "`1 vs 6`, `0,1 vs 2,3`, a list such as `0,1,2`, `all`, or `none` to predict a number. "
            "For the SVM auto is `1 vs 6` on MNIST and 0 to 4 against 5 to 9 on digits; for "
            "`linear` it is `none`; otherwise `all`."
        ),
    ] = "auto"
    label_column: Annotated[
        str,
        _data(
            "The column to predict. By default the one named label, target, class, character or y."
        ),
    ] = ""
    client_column: Annotated[
        str, _data("The column that names each row's client. For images, by default `writer_id`.")
    ] = ""
    drop_columns: Annotated[str, _data("Columns to leave out, separated by commas.")] = ""
    categorical_columns: Annotated[
        str, _data("Columns whose numbers are categories, separated by commas.")
    ] = ""
    missing: Annotated[str, _data("Values that mean 'missing', such as `chol=0,ca=-9`.")] = ""
    decimal: Annotated[Literal["auto", "point", "comma"], _data("A table's decimal mark.")] = "auto"
    header: Annotated[
        bool | Auto,
        _data(
            "Whether a table's first row names its columns. Without a header they are `column_1`, "
            "`column_2` and so on. Auto expects a header, and stops if that row looks like data."
        ),
    ] = "auto"
    dimension: Annotated[
        Annotated[int, Field(ge=1, le=500)],
        _key("Data", "Synthetic regression: the number of inputs."),
    ] = 10
    spread: Annotated[
        Amount,
        _key(
            "Data",
            "Synthetic regression: the root mean square distance of a client's parameter from the "
            "common one, whose length is 1.",
        ),
    ] = 0.5
    label_noise: Annotated[
        Amount, _key("Data", "Synthetic regression: the deviation of the noise.")
    ] = 0.05
    tail: Annotated[
        Literal["gaussian", "exponential", "weibull"],
        _key(
            "Data",
            "Synthetic regression: Gaussian noise, Laplace noise, or symmetric Weibull noise of "
            "shape 1/2.",
        ),
    ] = "gaussian"

    partition: Annotated[
        Literal["auto", "iid", "dirichlet", "natural"],
        _clients(
            "How rows go to clients. Auto is `natural` where the data name clients, else `iid`."
        ),
    ] = "auto"
    alpha: Annotated[
        Positive, _clients("Under `dirichlet`, the concentration of each client's mix of classes.")
    ] = 0.5
    population: Annotated[
        Literal["held-out", "test"],
        _clients(
            "Measure the population risk on each client's rows beyond its n, or on the test split."
        ),
    ] = "held-out"
    held_out: Annotated[Inside, _clients("The share of a client's rows held out when n is 0.")] = (
        0.2
    )
    unseen: Annotated[
        Whole | Inside | Literal["each"],
        _clients(
            "Clients kept out of training, beside the K: a count, a share of all clients, or "
            "`each` to leave out every named client in turn."
        ),
    ] = 0
    unseen_clients: Annotated[
        str, _clients("Named clients to keep out of training, separated by commas.", sweeps=False)
    ] = ""
    weights: Annotated[
        Literal["uniform", "size"],
        _clients("How much each client counts, in the mean model and in the risks."),
    ] = "uniform"
    noisy_clients: Annotated[
        Share, _clients("The share of clients whose inputs get Gaussian noise.")
    ] = 0.0
    input_noise: Annotated[Amount, _clients("That noise's deviation, on standardised inputs.")] = (
        0.2
    )

    model: Annotated[
        str,
        _model(
            "`svm`, `linear`, `cnn`, `resnet8`, `resnet20`, `resnet56`, or `module:factory` for an "
            "`nn.Module` or a learner. The synthetic regression needs `linear`."
        ),
    ] = "svm"
    epochs: Annotated[
        Count | Auto,
        _model(
            "Passes over the shard within a round. Auto is 40 for the SVM, 10 for `linear`, else "
            "1. On your own table it is 10 for the SVM and 50 for `linear`."
        ),
    ] = "auto"
    batch_size: Annotated[
        Count | Auto, _model("Auto is 1 for the SVM, 10 for `linear`, 128 for a ResNet, else 20.")
    ] = "auto"
    lr: Annotated[
        Positive | Auto,
        _model(
            "The local step size. Auto is 0.01 for the SVM and `linear`, 0.1 for a ResNet, "
            "else 0.03. On your own table it follows the size of the inputs."
        ),
    ] = "auto"
    anneal: Annotated[
        Annotated[float, Field(gt=0, le=1)] | Auto,
        _model(
            "SVM and `linear`: the step size falls smoothly over the whole training, whatever R "
            "is, to this share of `lr`. Auto is 0.1 on your own table, and otherwise 1."
        ),
    ] = "auto"
    weight_decay: Annotated[
        Amount | Auto,
        _model(
            "Spares intercepts, biases and normalisation. Auto is 0.0001 for the SVM, 0.0005 for a "
            "ResNet, else 0."
        ),
    ] = "auto"
    momentum: Annotated[
        Momentum, _model("Networks: local momentum, which starts anew each round.")
    ] = 0.0
    proximal: Annotated[
        Amount,
        _model("The weight μ of the pull μ/2 ‖w − w₀‖² towards the round's first model (FedProx)."),
    ] = 0.0
    local: Annotated[
        str, _model("Networks: `module:factory` for your own local loss and optimizer.")
    ] = ""
    augment: Annotated[
        bool | Auto, _model("Networks: random crops and flips. Auto is true on `cifar10`.")
    ] = "auto"
    normalisation: Annotated[
        Literal["average", "estimate"],
        _model(
            "Networks: average the normalisation statistics, or have the clients estimate them "
            "anew before each evaluation."
        ),
    ] = "average"
    features: Annotated[
        Annotated[int, Field(ge=0, le=100_000)],
        _model("SVM: random Fourier features of the standardised inputs; 0 for none."),
    ] = 4000
    gamma: Annotated[
        Positive | Literal["scale"],
        _model(
            "SVM: the RBF kernel is exp(−gamma ‖x − x′‖²). `scale` is 1 / inputs, or on your own "
            "table about 1.5 / columns."
        ),
    ] = "scale"
    kernel: Annotated[
        Literal["auto", "rbf", "mixed"],
        _model(
            "SVM: the RBF kernel, or its sum with a linear one. Auto is `mixed` on your own "
            "table, and otherwise `rbf`."
        ),
    ] = "auto"
    intercept: Annotated[
        bool | Auto,
        _model("SVM and `linear`: a bias term. Auto is true on your own data."),
    ] = "auto"
    radius: Annotated[
        Amount,
        _model(
            "SVM and `linear`: project the weights onto this ball after every step; 0 for none."
        ),
    ] = 0.0
    margin: Annotated[Amount, _model("SVM: the θ of the margin loss.")] = 0.2
    solver: Annotated[
        Literal["auto", "exact", "sgd"],
        _model(
            "`linear`: the exact minimiser from the clients' sums, or SGD. Auto is exact "
            "unless a key asks for something that only SGD does."
        ),
    ] = "auto"
    init: Annotated[
        str,
        _model(
            "The first model: `zeros`, `sphere`, a saved model or results folder, or plain weights "
            "in a safetensors or `.pt` file. Auto is zeros for the SVM and `linear`, and otherwise "
            "the model's own start.",
            sweeps=False,
        ),
    ] = "auto"
    independent_init: Annotated[
        bool,
        _model(
            "Your statement that a pretrained first model was made without any of these rows or "
            "unseen clients. Without it, certificates that depend on that are withheld.",
            sweeps=False,
        ),
    ] = False

    schedule: Annotated[
        Literal["shards", "steps"],
        _server(
            "R disjoint shards; or a fixed number of local steps over all of a client's rows, cut "
            "into R rounds."
        ),
    ] = "shards"
    passes: Annotated[
        Count, _server("How often the R shards are gone through: R × passes rounds in all.")
    ] = 1
    steps: Annotated[
        Whole, _server("Under the `steps` schedule, each client's local steps in all.")
    ] = 0
    strategy: Annotated[
        str,
        _server(
            "`fedavg`, `fedavgm`, `fedadam`, `median`, `relay`, or `module:factory` for your "
            "own rule."
        ),
    ] = "fedavg"
    per_round: Annotated[
        Whole,
        _server(
            "Clients per round, drawn in balanced cycles; 0 for all. Each has as many shards "
            "as visits."
        ),
    ] = 0
    server_lr: Annotated[
        Positive | Auto,
        _server("The server's step size. Auto is 0.003 for `fedadam` and 1 for `fedavgm`."),
    ] = "auto"
    server_momentum: Annotated[
        Momentum, _server("The momentum of `fedavgm`, and β₁ of `fedadam`.")
    ] = 0.9
    server_epsilon: Annotated[Positive, _server("The τ of `fedadam`.")] = 1e-4

    update_noise: Annotated[
        Amount,
        _measure(
            "The deviation of Gaussian noise on every client's update, for the PAC-Bayes bounds.",
            sweeps=True,
        ),
    ] = 0.0
    clip: Annotated[
        Amount, _measure("The largest norm of a client's update; 0 for any.", sweeps=True)
    ] = 0.0
    delta: Annotated[Inside, _measure("The probability with which a certificate may fail.")] = 0.05
    certificates: Annotated[bool, _measure("Whether to compute certificates.")] = True
    baselines: Annotated[
        bool | Auto,
        _measure(
            "Also train each named client alone and, in a simulation, all pooled. Auto is true for "
            "the SVM and `linear` on your own data with up to 20 clients."
        ),
    ] = "auto"
    contraction: Annotated[
        bool,
        _measure(
            "SVM and `linear`: estimate the contraction coefficient q of Theorem 4.1, from two "
            "more runs with random starts in each of the first 10 trials."
        ),
    ] = False
    intervals: Annotated[
        Literal["auto", "pool", "corrected"],
        _measure(
            "Whether intervals cover only the dealing of these rows, or are widened for the rows "
            "being a sample. Auto is `pool` for the named data sets, else `corrected`."
        ),
    ] = "auto"
    evaluate_every: Annotated[
        Whole | Auto,
        _measure(
            "Rounds between evaluations; 0 for the last only. Auto evaluates the SVM and "
            "`linear` in every round of the first 3 trials (in a sweep, in up to 50 rounds), "
            "and a network as often as a fifth of the time allows."
        ),
    ] = "auto"

    device: Annotated[
        str, _running("`cpu`, `cuda` or `cuda:N`. Auto is a GPU if there is one.")
    ] = "auto"
    memory: Annotated[
        Annotated[float, Field(ge=0.001)],
        _running("The budget in GB for cached features and for the runs that ride in one message."),
    ] = 2.0
    output_dir: Annotated[
        str,
        _running(
            "Where results folders go: by default `FEDGEN_OUTPUT_DIR`, or else `~/fedgen-results`."
        ),
    ] = ""
    name: Annotated[str, _running("The results folder's name; by default from the time.")] = ""
    resume: Annotated[str, _running("A results folder to continue, or to add trials to.")] = ""
    accept_edits: Annotated[
        bool,
        _running(
            "Go on although your own code was edited since the study began or the first model was "
            "trained. Set it only if the edit changes no result."
        ),
    ] = False
    report: Annotated[bool, _running("Whether to write the report at the end.")] = True
    tensorboard: Annotated[bool, _running("Whether to log the risks for TensorBoard.")] = False
    sites: Annotated[str, _running("The real sites that must take part, separated by commas.")] = ""
    wait: Annotated[Amount, _running("Seconds to wait for an absent node.")] = 300.0
    timeout: Annotated[
        Positive, _running("Seconds to wait for a connected site's reply before asking again.")
    ] = 3600.0
    on_missing: Annotated[
        Literal["stop", "continue"],
        _running(
            "When a site stays away: stop with a checkpoint, or go on without it and mark the "
            "results."
        ),
    ] = "stop"


FIELDS = {field.alias or name: field for name, field in Config.model_fields.items()}
"""The keys, spelt with hyphens."""


def trait(key: str, name: Literal["group", "sweeps", "shapes"]) -> Any:
    """Return what `_key` recorded about a key."""
    extra = FIELDS[key].json_schema_extra
    assert isinstance(extra, dict)
    return extra[name]
